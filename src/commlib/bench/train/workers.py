"""The ranks of one launch, which stay alive and work when they are asked."""

import contextlib
import json
import os
import select
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from commlib.bench import processes
from commlib.bench.train.worker.protocol import WorkerSpec, encode, reply_pipe, request_pipe

WORKER = ["-m", f"{processes.PACKAGE}.train.worker"]

# How often a wait looks whether the launcher has ended. Seldom, to leave the cores to the ranks.
_POLL_SECONDS = 0.5


class WorkersError(Exception):
    """The ranks failed, and must not be asked again. The message says why."""


class Workers:
    def __init__(
        self,
        spec: WorkerSpec,
        command: Sequence[str],
        env: Mapping[str, str],
        timeout: float,
        polls: bool,
    ) -> None:
        """Start `command` with a folder as its last argument.

        With `polls`, the ranks use the processor even when idle, so are stopped between requests.
        """
        self.timeout, self._polls = timeout, polls
        self._unread = b""
        with contextlib.ExitStack() as stack:
            self._folder = folder = stack.enter_context(processes.scratch())
            spec.save(folder)
            pipes = stack.enter_context(contextlib.ExitStack())
            self._replies = pipes.enter_context(_pipe(reply_pipe(folder)))
            self._requests = [
                pipes.enter_context(_pipe(request_pipe(folder, rank))) for rank in range(spec.ranks)
            ]
            self._process = processes.start([*command, str(folder)], env, folder)
            stack.callback(processes.stop, self._process)
            # First of all, since this wakes the ranks and ends them.
            stack.callback(pipes.close)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def ask(self, method: str, **arguments: Any) -> list[Any]:
        """Call a method of `worker.rank.Rank` on every rank. The answers come in no order."""
        for pipe in self._requests:
            os.write(pipe, encode({"method": method, "arguments": arguments}))
        deadline = time.monotonic() + self.timeout
        replies = [self._next_reply(deadline) for _ in self._requests]
        for reply in replies if self._polls else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(reply["pid"], signal.SIGSTOP)
        return [reply["value"] for reply in replies]

    def _next_reply(self, deadline: float) -> dict[str, Any]:
        while b"\n" not in self._unread:
            # Looked at before the pipe, so that a rank's last words are not missed.
            status, is_late = self._process.poll(), time.monotonic() > deadline
            if select.select([self._replies], [], [], _POLL_SECONDS)[0]:
                self._unread += os.read(self._replies, 1 << 16)
            elif status is not None:
                raise WorkersError(f"exit status {status}: {processes.last_line(self._folder)}")
            elif is_late:
                raise WorkersError(f"no result in {self.timeout:g} s")
        line, self._unread = self._unread.split(b"\n", 1)
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise WorkersError(reply["error"])
        return reply


@contextlib.contextmanager
def _pipe(path: Path) -> Iterator[int]:
    os.mkfifo(path)
    # With both ends, neither opening nor writing depends on a rank.
    descriptor = os.open(path, os.O_RDWR)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
