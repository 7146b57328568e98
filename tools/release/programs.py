"""Runs other programs in the checkout, each with a deadline."""

import contextlib
import shlex
import subprocess
from collections.abc import Mapping
from os import environ
from pathlib import Path

from . import ROOT, ReleaseError

ENVIRONMENT = ROOT / "scripts" / "environment"

_SECONDS_TO_STOP = 30


def run(
    *command: str | Path,
    minutes: float,
    capture: bool = False,
    stdin: str = "",
    variables: Mapping[str, str] | None = None,
) -> str:
    """Run a command, which must succeed. With `capture`, return its output and show none."""
    words = [str(word) for word in command]
    output = subprocess.PIPE if capture else None
    try:
        process = subprocess.Popen(
            words,
            cwd=ROOT,
            env={**environ, **(variables or {})},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            encoding="utf-8",
            errors="replace",
        )
    except FileNotFoundError:
        raise ReleaseError(f"{words[0]} is not installed") from None
    try:
        out, errors = process.communicate(stdin, timeout=60 * minutes)
    except subprocess.TimeoutExpired:
        raise ReleaseError(f"`{shlex.join(words)}` took more than {minutes:g} minutes") from None
    finally:
        _stop(process)
    if process.returncode:
        cause = errors.strip() if capture else "the cause is above"
        raise ReleaseError(f"`{shlex.join(words)}` failed: {cause}")
    return (out or "").rstrip("\n")


def _stop(process: subprocess.Popen[str]) -> None:
    # SIGTERM first: a build has compilers of its own to stop.
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_STOP)
    process.kill()


def output_of(*command: str | Path, stdin: str = "") -> str:
    return run(*command, minutes=5, capture=True, stdin=stdin)
