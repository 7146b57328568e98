"""A worker's process, as the agent of its host sees it."""

import fcntl
import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from commlib.runtime.child import ChildProcess
from commlib.runtime.tracebacks import TracebackScanner
from commlib.runtime.watchdog import Watchdog


class ProcessSpec(NamedTuple):
    command: list[str]
    env: dict[str, str]
    """The whole environment."""
    stdin: int | None
    pass_fds: tuple[int, ...] = ()


class WorkerProcess:
    """Starts when it is made. Another thread sets `exit_code`, and then calls `on_exit`."""

    def __init__(
        self,
        spec: ProcessSpec,
        cpus: Collection[int] | None,
        watchdog: Watchdog,
        on_exit: Callable[[], object],
    ) -> None:
        self.exit_code: int | None = None
        self.traceback = TracebackScanner()
        self.pipes: dict[int, int] = {}
        """The output pipes that are open, each with 0 for stdout or 1 for stderr."""
        with ExitStack() as on_error, ExitStack() as theirs:
            on_error.callback(self._close_pipes)
            stdout, stderr = (self._open_pipe(stream, theirs) for stream in (0, 1))
            watchdog.expect(stdout)
            with _affinity(cpus):
                # In a session of its own a worker gets Ctrl-C only from us, and so only once. It
                # can still read the terminal: job control restricts only a controlling terminal.
                self._child = ChildProcess(
                    spec.command,
                    watchdog,
                    env=spec.env,
                    stdin=spec.stdin,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=spec.pass_fds,
                )
            on_error.pop_all()
        self.pid = self._child.pid
        self.waiter = threading.Thread(target=self._wait, args=[on_exit], daemon=True)
        self.waiter.start()

    def read(self, pipe: int) -> tuple[int, bytes] | None:
        """Empty a pipe, and return its stream and data, if it has any. No data is its end."""
        try:
            data = os.read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
        except BlockingIOError:
            return None
        if stream := self.pipes[pipe]:
            self.traceback.feed(data)
        if not data:
            del self.pipes[pipe]
            os.close(pipe)
        return stream, data

    def close(self) -> None:
        """Free its resources, after its session has been killed."""
        self._child.reap()
        self._close_pipes()

    def _open_pipe(self, stream: int, theirs: ExitStack) -> int:
        reader, writer = os.pipe()
        theirs.callback(os.close, writer)
        self.pipes[reader] = stream
        os.set_blocking(reader, False)
        return writer

    def _close_pipes(self) -> None:
        while self.pipes:
            os.close(self.pipes.popitem()[0])

    def _wait(self, on_exit: Callable[[], object]) -> None:
        self.exit_code = self._child.exit_code(block=True)
        on_exit()


def explain_start_error(error: OSError, program: str) -> tuple[str, int]:
    """Return a message for a process that did not start, and the status that a shell gives."""
    status = 127 if isinstance(error, FileNotFoundError) else 126
    if error.filename != program:
        return f"cannot start the job: {error.strerror}", status
    if program.endswith(".py") and os.path.isfile(program):
        return f"cannot run {program!r} by itself; try: python {program}", status
    missing = isinstance(error, FileNotFoundError) and not os.path.exists(program)
    return f"cannot run {program!r}: {'command not found' if missing else error.strerror}", status


@contextmanager
def _affinity(cpus: Collection[int] | None) -> Iterator[None]:
    # A child inherits its parent thread's mask, so it is bound before it starts any thread,
    # with no preexec_fn, which is unsafe in a program that has threads.
    before = os.sched_getaffinity(0)
    with suppress(OSError):  # Some sandboxes forbid it, and binding is only for speed.
        os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)
