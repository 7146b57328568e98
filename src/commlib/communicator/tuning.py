"""The file that `commlib bench tune` writes, and `init` reads. docs/benchmark.md has its format."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from commlib import _core
from commlib._util.files import read_within

_FORMAT, _VERSION = "commlib tuning", 1


def write(path: str, thresholds: Mapping[str, int], about: Mapping[str, Any]) -> None:
    """Replace the file in one step, so that a job which is starting never reads half of it."""
    document = {"format": _FORMAT, "version": _VERSION, "thresholds": thresholds}
    document |= {"checksum": _checksum(thresholds), "about": about}
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps(document, indent=2) + "\n")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str) -> dict[str, int]:
    try:
        with open(path, "rb") as file:
            return _thresholds_in(json.loads(read_within(file, mebibytes=1)))
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        problem = f"is damaged: {error}"
    except ValueError as error:
        problem = str(error)
    raise ValueError(
        f"the tuning file {path!r} {problem}. `commlib bench tune` writes a new one, and without "
        "COMMLIB_TUNING the defaults apply."
    )


def as_text(thresholds: Mapping[str, int]) -> str:
    """Return them as the core takes them."""
    return ",".join(f"{name}={size}" for name, size in sorted(thresholds.items()))


def _thresholds_in(document: Any) -> dict[str, int]:
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f'is something else: it lacks "format": "{_FORMAT}"')
    if (version := document.get("version")) != _VERSION:
        raise ValueError(f"has version {version!r}, but this commlib reads {_VERSION}")
    thresholds = document.get("thresholds")
    if not isinstance(thresholds, dict):
        raise ValueError("is damaged: it has no thresholds")
    for name, size in thresholds.items():
        if not (name.isidentifier() and name.isascii() and type(size) is int):
            raise ValueError(f"is damaged: {name!r}: {size!r} is not a name with its bytes")
    # Whoever edits the file leaves the checksum out.
    if document.get("checksum", _checksum(thresholds)) != _checksum(thresholds):
        raise ValueError("is damaged: its thresholds do not match its checksum")
    if problem := _core.check_thresholds(as_text(thresholds)):
        raise ValueError(f"cannot be used: {problem}")
    return thresholds


def _checksum(thresholds: Mapping[str, int]) -> str:
    return f"{zlib.crc32(as_text(thresholds).encode()):08x}"
