"""Keras, and its back end.

A back end or a version that `commlib.keras` cannot use is a warning, and not an error: a program
may set KERAS_BACKEND itself, and Keras is often installed only because another package needs it.
"""

from collections.abc import Sequence

from commlib.doctor import KERAS_BACKENDS
from commlib.doctor.checks import advice
from commlib.doctor.facts import KerasFacts
from commlib.doctor.findings import Finding, Status
from commlib.doctor.runner import ProbeFailure

_CHECK = "frameworks.keras"


def check_keras(facts: KerasFacts | ProbeFailure | None, backends: Sequence[str]) -> Finding:
    """`backends` are those of `KERAS_BACKENDS` that are installed."""
    if facts is None:
        return Finding(_CHECK, Status.NOTE, "Keras is not installed", data={"installed": False})
    if backends:
        choose = f"set KERAS_BACKEND to {' or '.join(backends)}"
    else:
        choose = f"install one of {', '.join(KERAS_BACKENDS)}, and set KERAS_BACKEND to its name"
    if isinstance(facts, ProbeFailure):
        return advice.failed(_CHECK, facts, f"{choose}, or install Keras and its back end again")
    if facts.missing:
        summary = f"Keras cannot be imported: its back end needs {facts.missing}, which is missing"
        found = {"installed": True, "missing": facts.missing}
        return Finding(_CHECK, Status.WARNING, summary, fix=choose, data=found)

    summary = f"Keras {facts.version}, on its {facts.backend} back end"
    data = {"installed": True, "version": facts.version, "backend": facts.backend}
    if facts.backend in KERAS_BACKENDS and not facts.problem:
        return Finding(_CHECK, Status.OK, summary, data=data)
    summary += ", cannot train with commlib.keras"
    return Finding(_CHECK, Status.WARNING, summary, fix=facts.problem or choose, data=data)
