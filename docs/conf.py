"""Sphinx's settings, for `make docs`."""

import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]

project = "commlib"
release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = html_show_sourcelink = False
myst_heading_anchors = 4
default_role = "code"
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_numpy_docstring = False
napoleon_use_ivar = True  # or an attribute under `Attributes:` is listed twice

# It needs an older Python than the other frameworks, and the adapter checks its version.
if not find_spec("mxnet"):
    bases = {"optimizer.Optimizer": object, "gluon.Trainer": object}
    sys.modules["mxnet"] = mock.MagicMock(__version__="1.9.1", **bases)
