"""A child process that takes everything it started with it when it ends."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from commlib._util.deadline import Deadline
from commlib.runtime import sessions
from commlib.runtime.watchdog import Watchdog

_UNKNOWN_STATUS = 255
# The child imports what this process can, commlib itself included, but never its main script.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; from {} import main; main()"


def python_command(module: str) -> list[str]:
    """Return a command that runs a module's `main` with this process's Python and search path."""
    search_path = [each for each in sys.path if isinstance(each, str)]
    return [sys.executable, "-c", _BOOTSTRAP.format(module), *search_path]


class ChildProcess:
    """Leads a session of its own, which `watchdog` kills if this process dies first.

    It stays unreaped until `close`, so it keeps its pid and no signal can hit another process.
    `options` are those of `subprocess.Popen`.
    """

    def __init__(self, argv: Sequence[str], watchdog: Watchdog, **options: Any) -> None:
        self.popen: subprocess.Popen[bytes] = subprocess.Popen(
            argv, start_new_session=True, **options
        )
        self.pid = self.popen.pid
        self._watchdog = watchdog
        watchdog.guard(self.pid)

    def exit_code(self, *, block: bool = False) -> int | None:
        """Return its exit status or the negated number of a signal, or None while it runs."""
        flags = os.WEXITED | os.WNOWAIT | (0 if block else os.WNOHANG)
        try:
            info = os.waitid(os.P_PID, self.pid, flags)
        except ChildProcessError:  # The program ignores SIGCHLD, or reaps every child.
            return _UNKNOWN_STATUS
        if info is None:
            return None
        return info.si_status if info.si_code == os.CLD_EXITED else -info.si_status

    def wait(self, seconds: float) -> int | None:
        """Return its exit code, or None if it still runs after `seconds`."""
        deadline = Deadline(seconds)
        while (code := self.exit_code()) is None and not deadline.expired:
            deadline.pause(0.002)
        return code

    def stop(self, grace: float) -> None:
        """Send its session SIGTERM, and `close` once that is empty or `grace` seconds are over."""
        sessions.send({self.pid}, signal.SIGTERM)
        sessions.send({self.pid}, signal.SIGCONT)  # A stopped process acts on no other signal.
        deadline = Deadline(grace)
        while sessions.occupied({self.pid}) and not deadline.expired:
            deadline.pause(0.01)
        self.close()

    def close(self) -> None:
        """Kill its session, and reap it. Call this once."""
        sessions.kill({self.pid})
        self.reap()

    def reap(self) -> None:
        """Give up its pid and its pipes, after its session has been killed."""
        self._watchdog.forget(self.pid)
        # Not `wait`: a process that is stuck in the kernel outlasts SIGKILL.
        self.popen.poll()
        for pipe in filter(None, (self.popen.stdin, self.popen.stdout, self.popen.stderr)):
            pipe.close()
