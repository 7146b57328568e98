"""The package as installed. The recipe runs these against the conda package."""

import importlib
import pkgutil
import subprocess
import sys
from importlib.resources import files

import pytest

# The first runs the command, and the next are libraries whose files look like modules. The
# adapters and the ranks of some benchmarks need frameworks, and have tests of their own.
SKIPPED = ("__main__", "libcommlib", "jax", "keras", "mxnet", "ray", "spark", "tensorflow", "torch")


NEED_PYTORCH = [
    f"commlib.bench.worker.{name}." for name in ("generation", "slow_network", "training")
]


def modules_in(package, skipped=()):
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if not module.name.startswith(skipped) and f"{package}." not in NEED_PYTORCH:
            yield f"{package}.{module.name}"
            yield from modules_in(f"{package}.{module.name}", "torch_") if module.ispkg else ()


MODULES = list(modules_in("commlib", SKIPPED))


@pytest.mark.parametrize("name", MODULES)
def test_module_imports(name):
    assert importlib.import_module(name).__name__ == name


def test_types_are_shipped():
    assert files("commlib").joinpath("py.typed").is_file()
    assert files("commlib").joinpath("_core.pyi").is_file()


def test_the_command_starts_with_no_heavy_import():
    command = [sys.executable, "-X", "importtime", "-m", "commlib", "bench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "commlib.bench.plan" in imported
    assert "commlib.runtime.driver" not in imported
    assert not imported & {"jax", "ml_dtypes", "mpi4py", "numpy", "rich", "tensorflow", "torch"}


def test_the_documented_modules_need_no_import_of_their_own():
    code = "import commlib; print(commlib.status.divergence.__name__, commlib.launch.Ssh.__name__)"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)
        == "divergence Ssh\n"
    )
