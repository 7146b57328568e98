"""A process that outlives a killed launcher just long enough to kill its ranks."""

import os
import subprocess
import sys
from contextlib import suppress

from commlib.runtime import sessions


class Watchdog:
    """PR_SET_PDEATHSIG would not do: it reaches a wrapper script, but not the rank behind it."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", sessions.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            # Out of reach of whatever is sent to the launcher's process group.
            start_new_session=True,
        )

    def expect(self, stdout: int) -> None:
        """Identify the next rank by its pipe, in case the launcher dies before it has the pid."""
        self._tell(f"starting {os.fstat(stdout).st_ino}\n")

    def guard(self, session: int) -> None:
        self._tell(f"started {session}\n")

    def forget(self, session: int) -> None:
        """Before its leader is reaped, after which a stranger could get its number."""
        self._tell(f"ended {session}\n")

    def dismiss(self) -> None:
        with self._process:
            self._process.kill()

    def _tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # Somebody killed it, which is no reason to end the job.
            self._process.stdin.write(line.encode())
