"""Builds commlib with its CUDA plugin into a folder, with no index and no change to the Python.

As a program it takes the checkout and that folder.
"""

import hashlib
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from tools.gpu_tests import host

_WITHOUT_A_GPU = "sm_90"
_BUILD_PACKAGES = ("nanobind", "scikit-build-core")

# With no driver the plugin cannot start, so this only has the loader resolve all its symbols.
_CHECK = """
import ctypes, os, sys
from commlib import _core
folder = os.path.dirname(_core.__file__)
if not os.path.samefile(os.path.dirname(folder), sys.argv[1]):
    sys.exit(f"Python imports commlib from {folder}, and not this build: uninstall that one")
for plugin in ("libcommlib-cuda.so", "commlib-nccl-net.so"):
    ctypes.CDLL(os.path.join(folder, plugin), os.RTLD_NOW)
with open("/proc/self/maps") as maps:
    files = {line.split(None, 5)[-1].strip() for line in maps}
for file in sorted(files):
    if "/libnccl." in file or "/libcudart." in file:
        print("The plugin loads", file)
"""


def folder_in(parent: Path) -> Path:
    """Return a folder for this Python alone, since CMake remembers its packages."""
    key = repr([sys.prefix, *map(host.version_of, _BUILD_PACKAGES)])
    return parent / hashlib.sha256(key.encode()).hexdigest()[:12]


def build_variables(architectures: Sequence[str]) -> dict[str, str]:
    """Return the settings of the build. The user's variables override the defaults."""
    defaults = {"CUDAARCHS": " ".join(sorted(set(architectures))) or _WITHOUT_A_GPU}
    defaults["COMMLIB_UCX"] = "OFF"
    if nccl := host.nccl_wheel():
        defaults["NCCL_ROOT"] = str(nccl)
    chosen = {name: os.environ.get(name) or value for name, value in defaults.items()}
    return chosen | {"COMMLIB_CUDA": "ON"}


def python_variables(folder: Path) -> dict[str, str]:
    """Return the variables with which Python imports the build, and writes only to its folder."""

    def first(name: str, entry: Path) -> str:
        return os.pathsep.join(filter(None, [str(entry), os.environ.get(name)]))

    return {
        "PYTHONPATH": first("PYTHONPATH", folder / "site"),
        # CMake and ninja may be packages of a venv that is not active.
        "PATH": first("PATH", Path(sys.executable).parent),
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONUNBUFFERED": "1",
    }


def main(checkout: Path, folder: Path) -> int:
    if missing := [name for name in _BUILD_PACKAGES if not host.version_of(name)]:
        sys.exit(f"{sys.executable} lacks {' and '.join(missing)}: install that, or set PYTHON")
    os.chdir(checkout)
    site = folder / "site"
    shutil.rmtree(site, ignore_errors=True)
    backend = importlib.import_module("scikit_build_core.build")
    with tempfile.TemporaryDirectory() as wheels:
        name = backend.build_wheel(wheels, {"build-dir": str(folder / "cmake")})
        with zipfile.ZipFile(Path(wheels, name)) as wheel:
            wheel.extractall(site)
    return subprocess.run([sys.executable, "-c", _CHECK, site]).returncode


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
