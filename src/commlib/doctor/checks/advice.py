"""Fixes and version formats that several checks share."""

import sys
from pathlib import Path

from commlib.doctor.findings import Finding, Status
from commlib.doctor.runner import ProbeFailure

_PLUGINS = {
    "cuda": ('conda install "commlib=*=cuda*"', "the CUDA toolkit and NCCL"),
    "ucx": ("conda install libcommlib-ucx", "UCX and rdma-core, with their headers,"),
}


def from_conda(package: str) -> bool:
    """Return whether conda installed `package` here. pip may have, even in a conda environment."""
    return any(Path(sys.prefix, "conda-meta").glob(f"{package}-[0-9]*.json"))


def how_to_install_plugin(name: str) -> str:
    command, needs = _PLUGINS[name]
    if from_conda("commlib-base"):
        return command
    wheel = "install the commlib-cuda13 wheel, or " if name == "cuda" else ""
    source = f"install {needs} and build commlib from source"
    return f"{wheel}{source}, or use its conda package: {command}"


def how_to_repair_plugin(name: str) -> str:
    if from_conda("commlib-base"):
        action = f"conda install --force-reinstall libcommlib-{name}"
    else:
        action = "install commlib and the plugin again"
    return f"if LD_LIBRARY_PATH and LD_PRELOAD bring in no other version of its libraries, {action}"


def failed(check: str, failure: ProbeFailure, fix: str) -> Finding:
    if failure.timed_out:
        fix += "; on a host that is only slow, raise --timeout"
    return Finding(check, Status.ERROR, failure.description, details=failure.output, fix=fix)


def cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def nccl_version(number: int) -> str:
    # Until 2.8 the minor version had one digit.
    major, rest = divmod(number, 10000 if number >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def capability(number: int) -> str:
    return f"{number // 10}.{number % 10}"
