"""Running probes in child processes, so that a crash or a hang is only a result."""

import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, Generic, NamedTuple, TypeVar

from commlib._util.deadline import Deadline
from commlib.runtime import sessions
from commlib.runtime.signals import signal_name
from commlib.runtime.watchdog import Watchdog

_T = TypeVar("_T")

# A child imports what we can, and nothing from the current folder that we would not.
_BOOTSTRAP = (
    "import sys; call = sys.argv[1]; sys.path[:] = sys.argv[2:]; del sys.argv[1:]; "
    "from commlib.doctor.probes.child import main; main(call)"
)
_POLL_SECONDS = 0.01
_TAIL_BYTES, _TAIL_LINES, _LINE_LENGTH = 8192, 6, 300


class ProbeFailure(NamedTuple):
    """Why a probe gave no answer."""

    description: str
    output: list[str]
    """The last lines that it printed."""
    timed_out: bool = False


class RunningProbe(Generic[_T]):
    def __init__(
        self, process: subprocess.Popen[bytes], replies: IO[bytes], log: IO[bytes], timeout: float
    ) -> None:
        self._process = process
        self._replies = replies
        self._log = log
        self._deadline = Deadline(timeout)

    def result(self) -> _T | ProbeFailure:
        """Wait for the probe's answer until its deadline."""
        while (code := self._exit_code()) is None and not self._deadline.expired:
            time.sleep(_POLL_SECONDS)
        self.kill()
        said = self._said()
        if "result" in said:
            result: _T = said["result"]
            return result
        if "error" in said:
            ending = f"failed: {said['error']}"
        elif code is None:
            ending = f"did not finish in {self._deadline.timeout:g} s"
        elif code < 0:
            ending = f"crashed with {signal_name(-code)}"
        else:
            ending = f"ended the process with status {code}"
        step = said.get("step", "starting Python")
        return ProbeFailure(f"{step} {ending}", self._last_lines(), timed_out=code is None)

    def kill(self) -> None:
        # This gives up on a process that is stuck in a kernel driver, where `wait` would not.
        sessions.kill({self._process.pid})

    def _exit_code(self) -> int | None:
        # Left unreaped until the end, it keeps its id, so no signal can hit a stranger.
        try:
            info = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # We were started with SIGCHLD ignored, and the status is lost.
            return 255
        if info is None:
            return None
        return info.si_status if info.si_code == os.CLD_EXITED else -info.si_status

    def _said(self) -> dict[str, Any]:
        said: dict[str, Any] = {}
        self._replies.seek(0)
        for line in self._replies:
            with suppress(ValueError, TypeError):  # It may have died in mid-line.
                said.update(json.loads(line))
        return said

    def _last_lines(self) -> list[str]:
        self._log.seek(max(0, os.fstat(self._log.fileno()).st_size - _TAIL_BYTES))
        lines = self._log.read(_TAIL_BYTES).decode(errors="replace").split("\n")
        return [line.rstrip()[:_LINE_LENGTH] for line in lines if line.strip()][-_TAIL_LINES:]


class ProbeRunner:
    """Starts probes, which then run side by side."""

    def __init__(self, stack: ExitStack, environment: Mapping[str, str], timeout: float) -> None:
        self._stack = stack
        self._environment = environment
        self._timeout = timeout
        self._watchdog = Watchdog()
        stack.callback(self._watchdog.dismiss)

    def start(self, probe: Callable[..., _T], *arguments: object) -> RunningProbe[_T]:
        # Files, not pipes: they never fill up, and nobody waits for a grandchild to close them.
        # The answer has one to itself, since libraries print what they like.
        replies, log = (self._stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))  # noqa: SIM115
        # If we were started with stdin closed, the file has a number that the child needs.
        descriptor = fcntl.fcntl(replies, fcntl.F_DUPFD_CLOEXEC, 3)
        self._stack.callback(os.close, descriptor)
        call = json.dumps([descriptor, probe.__module__, probe.__name__, arguments])
        process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, call, *map(str, sys.path)],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[descriptor],
            start_new_session=True,
        )
        child: RunningProbe[_T] = RunningProbe(process, replies, log, self._timeout)
        self._stack.callback(process.poll)
        self._stack.callback(child.kill)
        self._watchdog.guard(process.pid)
        return child


@contextmanager
def probe_runner(environment: Mapping[str, str], timeout: float) -> Iterator[ProbeRunner]:
    """No probe outlives the block, nor this process if it is killed."""
    with ExitStack() as stack:
        yield ProbeRunner(stack, environment, timeout)
