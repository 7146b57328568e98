"""The library itself, and its settings."""

import os
import platform
import sys
from collections.abc import Collection, Iterator
from dataclasses import fields
from importlib.util import find_spec

import commlib
from commlib import _core
from commlib.doctor.findings import Finding, Status
from commlib.errors import CommError
from commlib.rendezvous import interfaces
from commlib.settings import Settings, misspelt_variables, variable_name

_BACKEND_MODULES = {"mpi": "mpi4py", "torch": "torch"}


def check_build() -> Iterator[Finding]:
    folder, python = os.path.dirname(_core.__file__), platform.python_version()
    yield Finding(
        "core.build",
        Status.OK,
        f"commlib {commlib.__version__}, Python {python}, {platform.machine()}",
        details=[f"in {folder}"],
        data={"folder": folder, "python": python, "executable": sys.executable},
    )
    kernels = _core.kernels()
    summary = f"CPU kernels that run here, best first: {', '.join(kernels)}"
    yield Finding("core.kernels", Status.OK, summary, data={"kernels": kernels})


def kernel_setting() -> str:
    """Return the kernel that a job would ask for, if it can run."""
    kernel = os.environ.get(variable_name("kernel"), "").strip().lower()
    return kernel if kernel in _core.kernels() else "auto"


def check_settings(transports: Collection[str]) -> Iterator[Finding]:
    """Check each variable separately, whereas `init` stops at the first bad one."""
    available = {"transport": ["auto", *transports], "kernel": ["auto", *_core.kernels()]}
    for setting in fields(Settings):
        variable = variable_name(setting.name)
        if not (given := os.environ.get(variable)):
            continue
        rule = setting.metadata["rule"]
        value, choices = rule.parse(given), available.get(setting.name)
        status, summary = Status.ERROR, f"{variable}={given}" if setting.repr else f"{variable} set"
        fix: str | None
        if value is None:
            summary += " is not valid"
            fix = f"unset it, or make it {rule.allowed}"
        elif choices is not None and value not in choices:
            summary += " is not available here"
            fix = f"unset it, or make it one of {', '.join(choices)}"
        elif problem := _problem_here(setting.name, value):
            summary += " is not available here"
            fix = f"unset or change it: {problem}"
        else:
            status, fix = Status.OK, None
        yield Finding("core.setting", status, summary, fix=fix, data={"variable": variable})
    yield from _misspelt()


def _problem_here(name: str, value: str) -> str | None:
    """Return why `init` would refuse a well-formed value on this host."""
    try:
        if name == "interface":
            interfaces.candidates(value)
        elif name == "tuning":
            # Imported late: it brings NumPy, which may be what is broken.
            from commlib.communicator import tuning

            tuning.read(value)
    except (CommError, ValueError) as error:
        return str(error)
    module = _BACKEND_MODULES.get(value) if name == "backend" else None
    return f"{module} is not installed" if module and find_spec(module) is None else None


def _misspelt() -> Iterator[Finding]:
    for variable, meant in misspelt_variables().items():
        # Never its value, which may be the secret.
        yield Finding(
            "core.setting",
            Status.WARNING,
            f"{variable} is not a setting, and has no effect",
            fix=f"rename it to {meant}",
            data={"variable": variable},
        )
