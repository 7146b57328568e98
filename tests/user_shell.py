"""What a user's shell would have: none of the development environment's compilers or libraries."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

_BUILD_VARIABLES = re.compile(
    r"CC|CXX|CPP|LD|AR|AS|NM|RANLIB|STRIP|.*FLAGS|CMAKE_.*|CONDA_PREFIX|CONDA_BUILD_.*|PYTHONPATH"
)
USER_ENV = {key: value for key, value in os.environ.items() if not _BUILD_VARIABLES.fullmatch(key)}
USER_ENV["PATH"] = os.pathsep.join(
    p for p in os.get_exec_path() if Path(p) != Path(sys.prefix, "bin")
)


def system_compiler():
    """Return the C++ compiler with which pip would build, or skip the test."""
    return shutil.which("c++", path=USER_ENV["PATH"]) or pytest.skip(
        "the system has no C++ compiler"
    )
