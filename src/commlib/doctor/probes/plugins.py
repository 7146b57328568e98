"""Loads a plugin, and asks it what it finds."""

import ctypes
import dataclasses
import json
import os
from typing import Any, TypeVar

from commlib import _core
from commlib.doctor.facts import Cuda, CudaPlugin, Port, Ucx, UcxPlugin
from commlib.doctor.probes.child import ProbeError, step
from commlib.doctor.probes.libraries import CUDA_LIBRARIES, file_of, loaded

_F = TypeVar("_F", Cuda, Ucx, Port)


def cuda() -> CudaPlugin:
    facts, problem = _load("cuda", Cuda)
    files = {library: loaded(library) for library in CUDA_LIBRARIES}
    return CudaPlugin(_is_installed("cuda"), problem, facts, files)


def ucx() -> UcxPlugin:
    facts, problem = _load("ucx", Ucx)
    if facts is not None:
        facts = dataclasses.replace(facts, ports=[_facts(Port, each) for each in facts.ports])
    return UcxPlugin(_is_installed("ucx"), problem, facts)


def _load(name: str, kind: type[_F]) -> tuple[_F | None, str | None]:
    step(f"loading the {name.upper()} plugin")
    text, problem = _core.check_plugin(name)
    return None if text is None else _facts(kind, json.loads(text)), problem


def _facts(kind: type[_F], reported: Any) -> _F:
    names = {field.name for field in dataclasses.fields(kind)}
    if missing := names.difference(reported):
        raise ProbeError(f"it does not report {', '.join(sorted(missing))}")
    return kind(**{name: reported[name] for name in names})


def _is_installed(name: str) -> bool:
    """Return whether the plugin's file is beside libcommlib, where the core looks for it."""
    core = file_of(ctypes.CDLL(_core.__file__).commlib_check_plugin)
    return os.path.exists(os.path.join(os.path.dirname(core), f"libcommlib-{name}.so"))
