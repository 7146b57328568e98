"""Finding out, again and again, which hosts an elastic job may use."""

import os
import select
import shlex
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

from commlib._util.deadline import Deadline
from commlib.runtime.child import ChildProcess
from commlib.runtime.events import DiscoveryFailed, Event, HostsFound
from commlib.runtime.hosts import MOST_MEBIBYTES, Host, check_fillable, parse_listing
from commlib.runtime.ssh import last_lines
from commlib.runtime.watchdog import Watchdog

_INTERVAL = 1.0
_SECONDS_TO_ANSWER = 30.0
_LONGEST_QUOTE = 500
_POLL_INTERVAL = 0.05


class DiscoveryError(Exception):
    """Its text is a whole explanation."""


@contextmanager
def polling(
    discover: Callable[[], Mapping[str, int]], report: Callable[[Event], None]
) -> Iterator[None]:
    """Call `discover` on a thread of its own, so that a slow answer holds up nothing else."""
    over = threading.Event()

    def poll() -> None:
        while not over.is_set():
            try:
                report(HostsFound({str(host): int(slots) for host, slots in discover().items()}))
            except DiscoveryError as error:
                report(DiscoveryFailed(str(error)))
            except Exception as error:
                report(DiscoveryFailed(f"host discovery raised {error!r}"))
            over.wait(_INTERVAL)

    threading.Thread(target=poll, name="commlib-discovery", daemon=True).start()
    try:
        yield
    finally:
        over.set()


class DiscoveryScript:
    """A file to run, or else a command for the shell, as Horovod takes it."""

    def __init__(self, script: str, slots: int | None, watchdog: Watchdog) -> None:
        self._name = f"the discovery script {script!r}"
        self._command = shlex.quote(os.path.abspath(script)) if os.path.isfile(script) else script
        self._slots = slots
        self._watchdog = watchdog
        self._closed = False
        self._running = threading.Lock()

    def __call__(self) -> list[Host]:
        with self._running:
            output = self._run()
        try:
            hosts = parse_listing(output, self._slots)
        except ValueError as error:
            words = str(error)[:_LONGEST_QUOTE]
            raise DiscoveryError(f"{self._name} printed nonsense in {words}") from None
        # This is also what a file looks like while it is being rewritten.
        if not hosts:
            raise DiscoveryError(f"{self._name} named no host")
        try:
            check_fillable(hosts, self._name)
        except ValueError as error:
            raise DiscoveryError(str(error)) from None
        return hosts

    def close(self) -> None:
        """End a run that is under way."""
        self._closed = True
        with self._running:
            pass

    def _run(self) -> bytes:
        if self._closed:
            return b""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with closing(
            ChildProcess(["/bin/sh", "-c", self._command], self._watchdog, **pipes)
        ) as shell:
            output, errors = self._read(shell)
            code = shell.exit_code()
        if code:
            lines = last_lines(errors)[-_LONGEST_QUOTE:]
            status = f"{self._name} ended with status {code}"
            raise DiscoveryError(status + (f" ({lines})" if lines else ""))
        return output

    def _read(self, process: ChildProcess) -> tuple[bytes, bytes]:
        """Read until the script exits, though something that it started may keep the pipes."""
        texts = {
            pipe.fileno(): b"" for pipe in (process.popen.stdout, process.popen.stderr) if pipe
        }
        poller = select.poll()
        for pipe in texts:
            poller.register(pipe, select.POLLIN)
        deadline = Deadline(_SECONDS_TO_ANSWER)
        while True:
            ended = process.exit_code() is not None
            for pipe, _ in (ready := poller.poll(0 if ended else _POLL_INTERVAL * 1000)):
                if not (data := os.read(pipe, 1 << 20)):
                    poller.unregister(pipe)
                texts[pipe] += data
            output, errors = texts.values()
            if ended and not ready:
                return output, errors
            if len(output) + len(errors) > MOST_MEBIBYTES << 20:
                raise DiscoveryError(f"{self._name} printed more than {MOST_MEBIBYTES} MiB")
            if self._closed or (not ended and deadline.expired):
                raise DiscoveryError(f"{self._name} did not end within {_SECONDS_TO_ANSWER:g} s")
