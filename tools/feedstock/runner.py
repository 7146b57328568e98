"""Runs the steps of a build: all their output goes to a log, and their progress to the screen."""

from __future__ import annotations

import os
import re
import shlex
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from . import BuildError

_MILESTONES = [
    (re.compile(r"Creating the (\S+) environment"), "making the {} environment"),
    (re.compile(r"Attempting to finalize metadata"), "solving the build environments"),
    (re.compile(r"Packaging ([a-z-]+)$"), "building {}"),
    (re.compile(r"TEST START: (?:.*/)?(\S+?)(?:\.conda)?$"), "testing {}"),
    (re.compile(r"Nothing to test for: (?:.*/)?(\S+?)(?:\.conda)?$"), "{} has no test to run"),
]
_LINES_OF_A_FAILURE = 40
_SECONDS_TO_STOP = 10


def minutes(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


class Runner:
    """Appends to `log`, which it first empties. All its steps together get `timeout` minutes."""

    def __init__(self, label: str, log: Path, *, timeout: float, verbose: bool) -> None:
        self.log = log
        self._label = label
        self._timeout = timeout
        self._verbose = verbose
        self._started = time.monotonic()
        self._announced: set[str] = set()
        self._tail: deque[str] = deque(maxlen=_LINES_OF_A_FAILURE)
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text("")

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def announce(self, message: str) -> None:
        if message not in self._announced:
            self._announced.add(message)
            print(f"{minutes(self.elapsed):>6}  {self._label}: {message}", flush=True)

    def run(self, command: Sequence[str], variables: Mapping[str, str], cwd: Path) -> None:
        self._tail.clear()
        with open(self.log, "a", buffering=1, encoding="utf-8") as log:
            log.write(f"$ {shlex.join(command)}\n")
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                # So that compilers and ranks can be stopped with it.
                start_new_session=True,
            )
            reader = threading.Thread(target=self._relay, args=(process.stdout, log), daemon=True)
            reader.start()
            try:
                status = process.wait(60 * self._timeout - self.elapsed)
                problem = f"failed with status {status}" if status else None
            except subprocess.TimeoutExpired:
                problem = f"was stopped after {self._timeout:g} minutes (see --timeout)"
            finally:
                _stop(process)
                reader.join(_SECONDS_TO_STOP)
        if problem:
            tail = "" if self._verbose else "".join(f"  | {line}\n" for line in self._tail)
            raise BuildError(f"{self._label} {problem}.\n{tail}The whole log is {self.log}")

    def _relay(self, lines: Iterable[str], log: TextIO) -> None:
        in_traceback = False
        for raw in lines:
            log.write(raw)
            line = raw.rstrip()
            # conda-build ends every failure with its own frames, which would push out the cause.
            frame = in_traceback and raw.startswith(" ")
            in_traceback = frame or line.startswith("Traceback (")
            if line and not in_traceback:
                self._tail.append(line)
            # If our stdout is closed, the build's output must still be drained.
            with suppress(BrokenPipeError):
                self._show(line)

    def _show(self, line: str) -> None:
        if self._verbose:
            print(line, flush=True)
            return
        for pattern, message in _MILESTONES:
            if found := pattern.match(line):
                self.announce(message.format(*found.groups()))


def _stop(process: subprocess.Popen[str]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_STOP)
