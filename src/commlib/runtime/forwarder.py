"""Sends a process's output to the driver, for a worker that has no agent.

The forwarder is a process of its own. So it still delivers what a worker printed as it crashed,
and never waits for the worker's GIL.
"""

import math
import os
import pickle
import select
import subprocess
import sys
from contextlib import closing, suppress

from commlib._rpc import Channel
from commlib._rpc.channel import poll
from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.runtime import addresses, protocol
from commlib.runtime.child import python_command
from commlib.runtime.events import WorkerStarted

_SECONDS_TO_FINISH = 3.0
_READY = b"ready\n"
_STDIN = 0


class OutputForwarder:
    """Takes over this process's stdout and stderr for good.

    The server at `token` gets `WorkerStarted`, and then `Output`, which it answers with `Consumed`.
    """

    def __init__(self, token: addresses.JoinToken, worker: int) -> None:
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        try:
            self._process = subprocess.Popen(
                python_command(__name__),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=readers,
                start_new_session=True,
            )
            self._tell(pickle.dumps((token, WorkerStarted(worker, os.getpid()), readers)))
            assert self._process.stdout is not None
            if (answer := self._process.stdout.readline()) != _READY:
                raise CommError(answer.decode().strip() or "its output cannot be forwarded")
            _redirect(*writers)
        finally:
            for descriptor in (*readers, *writers):
                os.close(descriptor)

    def close(self) -> None:
        """Wait until the driver has shown the output so far. Later output is discarded."""
        with open(os.devnull, "wb") as nowhere:
            _redirect(nowhere.fileno(), nowhere.fileno())
        # A byte and not the pipe's end, which a forked child would hold up.
        self._tell(b"!")
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_FINISH)

    def _tell(self, data: bytes) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(data)


def _redirect(stdout: int, stderr: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)


def main() -> None:
    token, started, readers = pickle.load(sys.stdin.buffer)
    try:
        channel = addresses.dial_driver(token)
    except CommError as error:
        print(error)
        return
    channel.send(started)
    os.write(1, _READY)
    streams = {reader: stream for stream, reader in enumerate(readers)}
    try:
        with closing(channel):
            _forward(channel, started.worker, streams)
    except OSError:
        _discard(streams)


def _forward(channel: Channel, worker: int, streams: dict[int, int]) -> None:
    """Return once the worker has ended or asked for that, and the driver has all of its output."""
    unconsumed, is_last, deadline = 0, False, Deadline(math.inf)
    while (unconsumed or not is_last) and not deadline.expired:
        sources = [] if is_last else [_STDIN, *(streams if unconsumed < protocol.WINDOW else ())]
        seconds = deadline.poll_interval() if is_last else None
        events = channel.events | dict.fromkeys(sources, select.POLLIN)
        ready = poll(events, seconds, channel.flush_at)
        if _STDIN in ready:
            is_last, deadline = True, Deadline(_SECONDS_TO_FINISH)
            ready = poll(dict.fromkeys(streams, select.POLLIN), 0)
        for reader in ready & streams.keys():
            data = os.read(reader, protocol.WINDOW)  # One read empties a pipe.
            unconsumed += len(data)
            stream = streams[reader] if data else streams.pop(reader)
            channel.send(protocol.Output(worker, stream, data))
        channel.flush()
        while isinstance(answer := channel.receive(), protocol.Consumed):
            unconsumed -= answer.size


def _discard(streams: dict[int, int]) -> None:
    """The driver is gone. A write to a pipe that nobody reads would raise in the worker."""
    while _STDIN not in (ready := poll(dict.fromkeys([_STDIN, *streams], select.POLLIN), None)):
        for reader in ready:
            if not os.read(reader, protocol.WINDOW):
                del streams[reader]
