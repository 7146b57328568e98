"""Runs probes in child processes, so that a crash or a hang is only a result."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Generic, NamedTuple, TypeVar, cast

from commlib._rpc import Channel, Message, ProtocolError
from commlib._util.deadline import Deadline
from commlib.doctor.probes.child import ProbeCall, ProbeRaised, ProbeStep
from commlib.runtime.child import ChildProcess, python_command
from commlib.runtime.signals import signal_name
from commlib.runtime.watchdog import Watchdog

_T = TypeVar("_T", bound=Message)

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
        self, call: ProbeCall, environment: Mapping[str, str], timeout: float, watchdog: Watchdog
    ) -> None:
        with ExitStack() as stack:
            # A file, which never fills up, whatever a library prints.
            self._log = stack.enter_context(tempfile.TemporaryFile())
            self._process = ChildProcess(
                python_command("commlib.doctor.probes.child"),
                watchdog,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
            )
            stack.callback(self._process.close)
            stdin, stdout = self._process.popen.stdin, self._process.popen.stdout
            assert stdin is not None
            assert stdout is not None
            self._channel = Channel((os.dup(stdout.fileno()), os.dup(stdin.fileno())))
            stack.callback(self._channel.close)
            self._stack = stack.pop_all()
        self._channel.awaits_greeting = True
        self._channel.send(call)
        self._deadline = Deadline(timeout)
        self._step = "starting Python"

    def result(self) -> _T | ProbeFailure:
        """Wait for the probe's answer until its deadline, and then end it."""
        with self._stack:
            while True:
                # Read before the pipe, so that the probe's last message is not missed.
                code, is_late = self._process.exit_code(), self._deadline.expired
                if (answer := self._receive()) or code is not None or is_late:
                    break
                time.sleep(_POLL_SECONDS)
            if isinstance(answer, ProbeRaised):
                ending = f"failed: {answer.error}"
            elif answer:
                return cast(_T, answer)
            elif code is None:
                ending = f"did not finish in {self._deadline.timeout:g} s"
            elif code < 0:
                ending = f"crashed with {signal_name(-code)}"
            else:
                ending = f"ended the process with status {code}"
            timed_out = answer is None and code is None
            return ProbeFailure(f"{self._step} {ending}", self._last_lines(), timed_out)

    def close(self) -> None:
        self._stack.close()

    def _receive(self) -> Message | None:
        """Take note of the steps that the probe has announced, and return its answer if it came."""
        try:
            while isinstance(message := self._channel.receive(), ProbeStep):
                self._step = message.doing
        except ProtocolError as error:
            return ProbeRaised(str(error))
        except ConnectionError:  # Its exit code says why.
            return None
        return message

    def _last_lines(self) -> list[str]:
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES))
        lines = tail.decode(errors="replace").split("\n")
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
        call = ProbeCall(probe.__module__, probe.__name__, list(arguments))
        running = RunningProbe[_T](call, self._environment, self._timeout, self._watchdog)
        self._stack.callback(running.close)
        return running


@contextmanager
def probe_runner(environment: Mapping[str, str], timeout: float) -> Iterator[ProbeRunner]:
    """No probe outlives the block, nor this process if it is killed."""
    with ExitStack() as stack:
        yield ProbeRunner(stack, environment, timeout)
