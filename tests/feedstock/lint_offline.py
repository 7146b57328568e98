"""Prints, as JSON, what `conda-smithy recipe-lint --conda-forge` finds in a recipe folder.

It leaves out the two rules that ask GitHub: that each maintainer has an account, and the list of
discouraged dependencies.
"""

import json
import sys
from unittest import mock

from conda_smithy import lint_recipe

with (
    mock.patch.object(lint_recipe, "_maintainer_exists", return_value=True),
    mock.patch.object(lint_recipe, "load_linter_toml_metdata", return_value=None),
):
    lints, hints = lint_recipe.main(sys.argv[1], conda_forge=True, return_hints=True)
print(json.dumps({"lints": lints, "hints": hints}))
