"""Keeps two commands from changing one folder at the same time."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import ReleaseError


@contextmanager
def locked(folder: Path, *, seconds: float) -> Iterator[None]:
    """Make `folder` if need be, and wait up to `seconds` for an exclusive lock on it."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    with open(folder / ".release.lock", "a") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise ReleaseError(f"another release is using {folder}") from None
                time.sleep(0.2)
        yield
