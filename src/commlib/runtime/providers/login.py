"""One host's ssh connection, from the login to the agent's first message."""

import os
import random
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack

from commlib._rpc import Channel, ProtocolError
from commlib.runtime import ssh
from commlib.runtime.child import ChildProcess
from commlib.runtime.events import HOST_FAILURE
from commlib.runtime.watchdog import Watchdog

# An sshd drops some callers while more than ten log in, as all hosts do at a jump host.
_RETRY_PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0)
_SECONDS_TO_EXIT = 2.0
_POLL_INTERVAL = 0.05
_STDERR_KEPT = 1 << 13


class Login:
    """Logs in on a thread of its own, which gives `done` the agent's channel, or why it failed."""

    def __init__(
        self,
        argv: list[str],
        script: bytes,
        watchdog: Watchdog,
        done: Callable[[Channel | str], None],
    ) -> None:
        self.process: ChildProcess | None = None
        self.has_agent = False
        self._argv, self._script, self._watchdog = argv, script, watchdog
        # A file, because it never fills up. A shared connection's master would keep a pipe open.
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._stderr_start = 0
        self._cancelled = threading.Event()
        self._calling_done = threading.Lock()
        self._thread = threading.Thread(
            target=self._run, args=[done], name="commlib-ssh", daemon=True
        )
        self._thread.start()

    def progress(self) -> str:
        if self.has_agent:
            return "it was still trying to reach the launcher"
        return ssh.last_lines(self._printed(0)) or "ssh, or Python there, had not answered"

    def explain_end(self) -> str:
        """Say why the connection to the agent has ended."""
        assert self.process is not None
        self.process.wait(_SECONDS_TO_EXIT / 4)
        lines = ssh.last_lines(self._printed(self._stderr_start))
        return "the ssh connection or the agent ended" + (f" ({lines})" if lines else "")

    def cancel(self) -> None:
        """Prevent any later call of `done`, without waiting for the login's thread."""
        with self._calling_done:
            self._cancelled.set()

    def close(self) -> None:
        """Kill ssh, if it still runs."""
        self.cancel()
        self._thread.join()
        if self.process is not None:
            self.process.close()
        self._stderr.close()

    def _run(self, done: Callable[[Channel | str], None]) -> None:
        outcome = self._attempt()
        for pause in _RETRY_PAUSES:
            if self.has_agent or not ssh.was_dropped(self._printed(self._stderr_start)):
                break
            if self._cancelled.wait(random.uniform(pause / 2, pause)):
                return
            outcome = self._attempt()
        with self._calling_done:
            if outcome is not None and not self._cancelled.is_set():
                done(outcome)
            elif isinstance(outcome, Channel):
                outcome.close()

    def _attempt(self) -> Channel | str | None:
        """Return the agent's channel, or why there is none, or None if cancelled."""
        self._skip_stderr()
        with ExitStack() as on_failure:
            try:
                channel = self._run_ssh(on_failure)
                while channel.receive() is None:
                    if self._cancelled.is_set():
                        return None
                    channel.wait(_POLL_INTERVAL)
            except ProtocolError:
                return "it has another build of this version of commlib"
            except ConnectionError:
                status = self.process.wait(_SECONDS_TO_EXIT) if self.process else None
                printed = self._printed(self._stderr_start)
                return ssh.explain(printed, HOST_FAILURE if status is None else status)
            except OSError as error:
                return f"ssh cannot be run: {error}"
            on_failure.pop_all()
        self.has_agent = True
        self._skip_stderr()  # A banner says nothing about a later failure.
        return channel

    def _run_ssh(self, on_failure: ExitStack) -> Channel:
        if previous := self.process:
            self.process = None
            previous.close()
        (stdin, writer), (reader, stdout) = os.pipe(), os.pipe()
        channel = Channel((reader, writer))
        on_failure.callback(channel.close)
        try:
            # With no terminal and no askpass, even a jump host's ssh has nowhere to prompt.
            env = {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}
            streams = {"stdin": stdin, "stdout": stdout, "stderr": self._stderr}
            self.process = ChildProcess(self._argv, self._watchdog, env=env, **streams)
        finally:
            os.close(stdin)
            os.close(stdout)
        channel.awaits_greeting = True
        channel.write(self._script)
        return channel

    def _skip_stderr(self) -> None:
        self._stderr_start = os.fstat(self._stderr.fileno()).st_size

    def _printed(self, start: int) -> bytes:
        """Return the end of what ssh and the other host have printed since the offset `start`."""
        descriptor = self._stderr.fileno()
        start = max(start, os.fstat(descriptor).st_size - _STDERR_KEPT)
        return os.pread(descriptor, _STDERR_KEPT, start)
