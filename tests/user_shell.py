"""What a user's shell would have: none of the development environment's compilers or libraries."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

_BUILD_VARIABLES = re.compile(
    r"CC|CXX|CPP|LD|AR|AS|NM|RANLIB|STRIP|.*FLAGS|CONDA_PREFIX|CONDA_BUILD_.*|PYTHONPATH"
    r"|CMAKE_(?!CXX_COMPILER_LAUNCHER).*"  # The compiler cache changes no result.
)
USER_ENV = {key: value for key, value in os.environ.items() if not _BUILD_VARIABLES.fullmatch(key)}
USER_ENV["PATH"] = os.pathsep.join(
    p for p in os.get_exec_path() if Path(p) != Path(sys.prefix, "bin")
)


def find_compiler(path=None):
    """Return the C++ compiler on `path`, by the name that pip's build uses.

    The compiler cache takes `c++` and `g++` for different compilers.
    """
    return shutil.which("g++", path=path) or shutil.which("c++", path=path)


def system_compiler():
    """Return the C++ compiler with which pip would build, or skip the test."""
    return find_compiler(USER_ENV["PATH"]) or pytest.skip("the system has no C++ compiler")


def system_cmake():
    """Return the system's CMake, which pip prefers, or None if it is missing or too old."""
    if cmake := shutil.which("cmake", path=USER_ENV["PATH"]):
        output = subprocess.check_output([cmake, "--version"], env=USER_ENV, text=True, timeout=60)
        major, minor = re.search(r"(\d+)\.(\d+)", output).groups()
        if (int(major), int(minor)) >= (3, 24):
            return cmake
    return None
