"""This checkout's tool environments and scratch folder, which lie outside it."""

from __future__ import annotations

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import BuildError

_NO_CONDA = """\
found no conda tool, and the build needs one to fetch its compilers. Install any of:
  Miniforge (conda and mamba)  https://conda-forge.org/download/
  micromamba (one file)        https://mamba.readthedocs.io/
Then put it on PATH, or set DEV_TOOL to the program."""


class Workspace:
    def __init__(self, root: Path) -> None:
        self._script = root / "scripts" / "environment"
        if self._query("tool") == "venv":
            raise BuildError(_NO_CONDA)
        self.home = Path(self._query("home"))
        if any(character.isspace() for character in str(self.home)):
            raise BuildError(
                f"conda cannot build in {str(self.home)!r}: set DEV_CACHE to a path without spaces"
            )
        self.scratch = self.home / "packaging"

    def _query(self, subcommand: str) -> str:
        done = subprocess.run([self._script, subcommand], capture_output=True, timeout=60)
        if done.returncode:
            raise BuildError(os.fsdecode(done.stderr).strip().removeprefix("error: "))
        return os.fsdecode(done.stdout).rstrip("\n")

    def command(self, environment: str, *words: str | Path) -> list[str]:
        """A command that runs in one of environments/, which is made first if need be."""
        return [str(word) for word in (self._script, "run", environment, *words)]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Start with an empty scratch folder, and keep it only if the build fails."""
        self.home.mkdir(parents=True, exist_ok=True)
        with open(self.home / "packaging.lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BuildError(
                    "this checkout is already being built: wait for that, or set another DEV_CACHE"
                ) from None
            # A package left from an earlier run could stand in for one that this run lacks.
            if self.scratch.exists():
                shutil.rmtree(self.scratch)
            self.scratch.mkdir()
            yield
            shutil.rmtree(self.scratch, ignore_errors=True)
