"""One run of ssh: its process, the link over its streams, and what it prints."""

import os
import select
import subprocess
import time
from contextlib import suppress

from commlib._util.deadline import Deadline
from commlib.runtime.events import HOST_TROUBLE
from commlib.runtime.link import Link

_SECONDS_TO_EXIT = 2.0
_STDERR_KEPT = 1 << 13


class Connection:
    def __init__(self, argv: list[str], deadline: float) -> None:
        # With no terminal and no askpass, even a jump host's ssh has nowhere to prompt.
        self._process = subprocess.Popen(
            argv,
            env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        pipes = self._process.stdin, self._process.stdout, self._process.stderr
        self._pipes = stdin, stdout, stderr = [pipe for pipe in pipes if pipe is not None]
        os.set_blocking(stderr.fileno(), False)
        self._watched = {stderr.fileno(): select.POLLIN}
        self.session = self._process.pid
        self.link = Link(stdout.fileno(), stdin.fileno(), deadline, greeted=False)
        self.stderr = b""
        """The end of what ssh and the other side have printed."""

    def step(self) -> None:
        if self.link.step(self._watched):
            self._read_stderr()

    def await_exit(self) -> int:
        """Return ssh's status, with its last words in `stderr`."""
        status = self._status()
        self._read_stderr()
        return status

    def hang_up(self) -> None:
        """Free the descriptors. ssh stays unreaped, so its session's number stays ours."""
        self.link.close()
        for pipe in self._pipes:
            pipe.close()

    def close(self) -> None:
        """Once ssh has ended or has been killed."""
        self._process.poll()
        self.hang_up()

    def _status(self) -> int:
        # Its stderr need never end: a shared connection's master keeps it.
        deadline = Deadline(_SECONDS_TO_EXIT)
        with suppress(ChildProcessError):
            while not deadline.expired:
                if info := os.waitid(os.P_PID, self.session, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    return info.si_status
                time.sleep(0.01)
        return HOST_TROUBLE

    def _read_stderr(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._pipes[2].fileno(), 1 << 16)
            self.stderr = (self.stderr + data)[-_STDERR_KEPT:]
            if not data:
                self._watched = {}
