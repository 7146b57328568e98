"""Every public function, method and class has a docstring with its arguments and its result."""

import importlib.util
import re
import subprocess
import sys
import types

import docstring_rules
import pytest
from pages import ROOT

# By package: the frameworks that it needs, and its public modules besides those in its `__all__`.
PACKAGES = {
    "commlib": ([], []),
    "commlib.launch": ([], []),
    "commlib.status": ([], []),
    "commlib.elastic": ([], []),
    "commlib.training.algorithms": ([], []),
    "commlib.training.compression": ([], []),
    "commlib.torch": (["torch"], ["ddp", "elastic", "parallel"]),
    "commlib.torch_distributed": (["torch"], []),
    "commlib.tensorflow": (["tensorflow"], ["elastic", "keras"]),
    "commlib.keras": (["keras"], ["callbacks", "elastic"]),
    "commlib.jax": (["jax"], ["distributed", "elastic"]),
    "commlib.mxnet": ([], []),
    "commlib.ray": (["ray"], ["ray_logger"]),
    "commlib.spark": (
        ["pyspark", "torch", "keras"],
        ["torch", "keras", "task", "common.backend", "common.store"],
    ),
}


def modules_of(package):
    return [package, *(f"{package}.{name}" for name in PACKAGES[package][1])]


@pytest.mark.parametrize("package", PACKAGES)
def test_the_public_names_are_described(package):
    if missing := [name for name in PACKAGES[package][0] if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {missing[0]}")
    # In a process of its own, since some frameworks crash when they share one.
    command = [sys.executable, docstring_rules.__file__, *modules_of(package)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    if done.stdout:
        pytest.fail(done.stdout, pytrace=False)


def test_every_module_of_the_reference_is_checked():
    reference = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.rst"))
    checked = {module for package in PACKAGES for module in modules_of(package)}
    assert set(re.findall(r"automodule:: (\S+)", reference)) <= checked


SAMPLE = '''
"""A module."""
import dataclasses

def good(x, *rest, **options) -> int:
    """Add.

    Args:
        x: A number, whose description
            goes_on: here.
        *rest, **options: More.

    Returns:
        The sum.
    """

def summarized() -> int:
    """Return one."""

def bare(): ...

def partial(x, y) -> int:
    """Add x and y.

    Args:
        x: A number.
        z: Another.
    """

@dataclasses.dataclass
class Base:
    """A class."""
    size: int
    def method(self) -> None:
        """Do it."""
    def other(self): ...
    @property
    def value(self): ...

class Derived(Base):
    def method(self) -> None: ...

def _private(): ...
'''


def test_what_the_check_finds():
    module = types.ModuleType("sample")
    exec(SAMPLE, vars(module))
    assert list(docstring_rules.problems_of(module)) == [
        "sample.bare: no docstring",
        "sample.partial: Args lacks y",
        "sample.partial: Args names z, which it does not take",
        "sample.partial: no Returns",
        "sample.Base: Args lacks size",
        "sample.Base.other: no docstring",
        "sample.Base.value: no docstring",
        "sample.Derived: no docstring",
        "sample.Derived.other: no docstring",
        "sample.Derived.value: no docstring",
    ]
