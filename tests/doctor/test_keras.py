"""Keras: its version, its back end, and what `commlib.keras` needs of both."""

import importlib.metadata
from importlib.util import find_spec

import pytest

from commlib.doctor.checks.keras import check_keras
from commlib.doctor.facts import KerasFacts

CHECK = "frameworks.keras"


def require(*modules):
    if missing := [name for name in modules if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


@pytest.fixture
def diagnose(diagnose_for_real, tmp_path):
    """Checks the real Keras, after `prelude` has run in each process."""
    require("keras")

    def run(backend, prelude=""):
        (tmp_path / "sitecustomize.py").write_text(prelude)
        env = {"KERAS_BACKEND": backend, "KERAS_HOME": tmp_path, "PYTHONPATH": tmp_path}
        return diagnose_for_real("--frameworks=keras", "--no-self-test", **env)

    return run


@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_it_trains_on_each_back_end(diagnose, backend):
    require(backend)
    report, version = diagnose(backend), importlib.metadata.version("keras")
    finding = report.expect(CHECK, "ok", f"Keras {version}, on its {backend} back end")
    assert finding["data"] == {"installed": True, "version": version, "backend": backend}
    assert [each for each in report.findings if each["check"].startswith("frameworks")] == [finding]


def test_it_trains_on_the_cpu_whatever_device_the_user_has_chosen(diagnose):
    require("jax")
    diagnose("jax", "import os\nos.environ['JAX_PLATFORMS'] = 'cuda'").expect(CHECK, "ok", "jax")


@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
def test_a_back_end_that_is_not_installed(diagnose, backend):
    require("jax")
    hide = f"""
import sys
from importlib.machinery import PathFinder

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name == {backend!r} else super().find_spec(name, *rest)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""
    report = diagnose(backend, hide)
    finding = report.expect(CHECK, "warning", f"needs {backend}", fix="set KERAS_BACKEND to")
    assert "jax" in finding["fix"]
    assert backend not in finding["fix"]
    assert (report.status, finding["data"]["missing"]) == (0, backend)


def test_a_back_end_that_cannot_train(diagnose):
    require("jax")  # Keras's NumPy back end uses it.
    diagnose("numpy").expect(CHECK, "warning", "numpy back end", "cannot", fix="KERAS_BACKEND")


def test_a_misspelt_back_end(diagnose):
    report = diagnose("pytorch")
    report.expect(CHECK, "error", "importing keras failed", "pytorch", fix="KERAS_BACKEND")


@pytest.mark.parametrize(("module", "oldest"), [("keras", "3.5"), ("jax", "0.6")])
def test_a_version_that_the_adapter_refuses(diagnose, module, oldest):
    require("jax")
    # Only in the process that imports the adapter, and only once Keras has checked the version too.
    prelude = f"""
import sys

def hook(event, arguments):
    if event == "import" and arguments[0] == "commlib.keras":
        sys.modules[{module!r}].__version__ = "0.5.0"

sys.addaudithook(hook)
"""
    report = diagnose("jax", prelude)
    report.expect(CHECK, "warning", "cannot train", fix=f"needs {module} {oldest} or later")


def test_with_no_keras_or_no_back_end_at_all():
    absent = check_keras(None, ["torch"])
    assert (absent.status, absent.data) == ("note", {"installed": False})
    alone = check_keras(KerasFacts(None, None, "tensorflow", None), [])
    assert alone.fix.startswith("install one of tensorflow, torch, jax")
