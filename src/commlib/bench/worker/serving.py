"""A worker's main loop: it sleeps until the harness calls, and ends when the harness hangs up."""

from __future__ import annotations

import contextlib
import fcntl
import importlib
import os
import select
import signal
import socket
import subprocess
import threading
from typing import Any

from ..._rpc import Channel, Message
from .protocol import (
    RELAY,
    VARIABLE,
    Connected,
    ConnectInfo,
    Pause,
    ProgramSpec,
    UnsupportedError,
    WorkerCall,
    WorkerReply,
)

_LONGEST_SLEEP = 3600


class CallHandler:
    """Turns a call into a reply. The library starts with the first call that needs it."""

    def __init__(self, spec: ProgramSpec) -> None:
        self._spec = spec
        self._rank: Any = None

    def answer(self, call: WorkerCall) -> WorkerReply:
        try:
            return WorkerReply(self._run(call))
        except UnsupportedError as error:
            return WorkerReply(unsupported=str(error))
        except Exception as error:
            return WorkerReply(error=f"{type(error).__name__}: {error}")

    def _run(self, call: WorkerCall) -> Any:
        if self._rank is None:
            if call.method == "close":
                return None
            program = importlib.import_module(self._spec.program, __package__)
            if call.method == "version":
                return program.load_library(self._spec)
            self._rank = program.Rank(self._spec)
        return getattr(self._rank, call.method)(**call.arguments)


def main() -> None:
    channel = _connect(ConnectInfo.from_text(os.environ[VARIABLE]))
    threading.Thread(target=_exit_on_hang_up, args=[channel.reader], daemon=True).start()
    channel.send(Connected())
    with contextlib.suppress(ConnectionError):
        while True:
            message = _receive(channel)
            if isinstance(message, ProgramSpec):
                handler = CallHandler(message)
            elif isinstance(message, WorkerCall):
                channel.send(handler.answer(message))
            elif isinstance(message, Pause):
                _stop_until_input(channel.reader)
    # A normal exit could wait in MPI_Finalize for ranks that are waiting for this one.
    os._exit(0)


def _connect(info: ConnectInfo) -> Channel:
    if info.path:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(info.path)
        return Channel(connection)
    ours, theirs = socket.socketpair()
    with theirs:
        subprocess.Popen([info.python, "-P", "-m", RELAY], stdin=theirs.fileno())
    return Channel(ours)


def _receive(channel: Channel) -> Message:
    while (message := channel.receive()) is None:
        channel.wait(_LONGEST_SLEEP)
    return message


def _exit_on_hang_up(connection: int) -> None:
    """End this worker when the harness hangs up, even if it is stuck in a collective."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    poller.poll()
    os._exit(0)


def _stop_until_input(connection: int) -> None:
    """Stop the threads of a library that polls. The kernel continues them at the next input."""
    flags = fcntl.fcntl(connection, fcntl.F_GETFL)
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGCONT)
    fcntl.fcntl(connection, fcntl.F_SETFL, flags | os.O_ASYNC)
    # If the next call has come already, the `Wake` that follows it does that.
    os.kill(os.getpid(), signal.SIGSTOP)
    fcntl.fcntl(connection, fcntl.F_SETFL, flags)
