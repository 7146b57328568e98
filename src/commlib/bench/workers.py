"""Starts and stops the workers of one setting: a process for each rank, which waits for calls."""

import contextlib
import os
import queue
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from commlib._rpc import Channel, Message, Server
from commlib._rpc.keys import KeyPair
from commlib._rpc.tls import Corrupted
from commlib._util.deadline import Deadline
from commlib.bench import relay, ucx
from commlib.bench.candidates import Candidate, Setting, UnavailableError
from commlib.bench.plan import Plan
from commlib.bench.worker.protocol import (
    VARIABLE,
    Connected,
    ConnectInfo,
    Pause,
    UnsupportedError,
    Wake,
    WorkerCall,
    WorkerReply,
)
from commlib.errors import CommError
from commlib.runtime.addresses import listen
from commlib.runtime.child import ChildProcess
from commlib.runtime.layout import first_slots, slots_of
from commlib.runtime.watchdog import Watchdog
from commlib.settings import Settings

_PROGRAM = Path(__file__).with_name("start_worker.py")
# How often a wait looks whether the launcher has ended. Seldom, to leave the cores to the ranks.
_POLL_SECONDS = 0.25
_SECONDS_TO_END = 5


class WorkersError(Exception):
    """The workers failed, and must not be called again. The message says why."""


class Workers(Protocol):
    def call(self, method: str, timeout: float, /, **arguments: Any) -> list[Any]:
        """Call a method of the program's `Rank` on every rank. The results come in no order."""

    def pause(self) -> None:
        """Leave the cores to others until the next call."""

    def close(self, *, failed: bool) -> set[str]:
        """End the workers, and return what UCX says that they used."""


def value_of(reply: WorkerReply) -> Any:
    if reply.error:
        raise WorkersError(reply.error)
    if reply.unsupported:
        raise UnsupportedError(reply.unsupported)
    return reply.value


def library_version(plan: Plan, candidate: Candidate) -> str:
    """Return the name and version of a candidate's library, which is loaded but not started."""
    try:
        worker = LaunchedWorkers(replace(plan, ranks=1, hosts=()), candidate, Setting("alone"))
        try:
            return str(worker.call("version", plan.start_timeout)[0])
        finally:
            worker.close(failed=True)
    except WorkersError as error:
        hint = " (--peer NAME=ENV takes it from another environment)"
        is_here = candidate.python == sys.executable
        raise UnavailableError(f"{candidate.python}: {error}{hint * is_here}") from None


def _folder_for_a_socket() -> "tempfile.TemporaryDirectory[str]":
    # The path of a Unix socket is limited to 107 bytes.
    is_short = len(os.fsencode(tempfile.gettempdir())) <= 70
    return tempfile.TemporaryDirectory(prefix="commlib-bench-", dir=None if is_short else "/tmp")


class LaunchedWorkers:
    """Workers that the setting's launcher starts, and that connect back to this process."""

    def __init__(self, plan: Plan, candidate: Candidate, setting: Setting) -> None:
        self._polls = candidate.polls
        self._channels: list[Channel] = []
        #: Each message as it arrives, and None for a connection that has ended.
        self._events: queue.SimpleQueue[tuple[Channel, Message | None]] = queue.SimpleQueue()
        with contextlib.ExitStack() as stack:
            name = stack.enter_context(_folder_for_a_socket())
            self._folder, self._log = Path(name), Path(name, "output.log")
            watchdog = Watchdog()
            stack.callback(watchdog.dismiss)
            self._server = Server(
                lambda channel, message: self._events.put((channel, message)),
                lambda channel: self._events.put((channel, None)),
            )
            stack.callback(self._server.close)
            env = {**setting.env, VARIABLE: self._listen(plan).to_text()}
            if plan.transport == "ucx" and not plan.hosts:
                env |= ucx.logging_into(self._folder)
            command = [*setting.launcher, candidate.python, str(_PROGRAM)]
            self._process = self._start(command, env, watchdog)
            stack.callback(self._process.stop, _SECONDS_TO_END)
            # Before that, since a worker ends by itself when its connection does, on any host.
            stack.callback(self._server.close)

            deadline = Deadline(plan.start_timeout)
            late = f"its ranks did not start in {plan.start_timeout:g} s"
            while len(self._channels) < plan.ranks:
                channel, message = self._receive(deadline, late)
                if isinstance(message, Connected):
                    self._channels.append(channel)
            self._server.call(self._server.stop_listening)
            # A TCP store would listen on every address, which only other hosts need.
            store = "env://" if plan.hosts else (self._folder / "store").as_uri()
            self._send(candidate.spec(plan, setting.options, store=store))
            self._stack = stack.pop_all()

    def call(self, method: str, timeout: float, /, **arguments: Any) -> list[Any]:
        self._send(WorkerCall(method, arguments))
        deadline = Deadline(timeout)
        replies: list[WorkerReply] = []
        while len(replies) < len(self._channels):
            _, reply = self._receive(deadline, f"no result in {timeout:g} s")
            if isinstance(reply, WorkerReply):
                if reply.error:  # At once, since the others may wait for that rank for ever.
                    raise WorkersError(reply.error)
                replies.append(reply)
        return [value_of(reply) for reply in replies]

    def pause(self) -> None:
        if self._polls:
            self._send(Pause())

    def close(self, *, failed: bool) -> set[str]:
        with self._stack:
            if not failed:
                with contextlib.suppress(WorkersError):
                    self.call("close", _SECONDS_TO_END)
                    self._server.close()
                    self._process.wait(_SECONDS_TO_END)
            return ucx.usage_logged_in(self._folder)

    def _listen(self, plan: Plan) -> ConnectInfo:
        try:
            if first_slots(slots_of(plan.hosts or ()), plan.ranks).keys() - {socket.gethostname()}:
                listener, endpoints = listen(Settings.load(), remote=True, local=True)
                pair = KeyPair()
                self._server.listen(listener, partial(relay.find_key, pair, self._log))
                return ConnectInfo("", tuple(endpoints), pair.public.hex(), sys.executable)
            path = os.fspath(self._folder / "socket")
            listener = socket.create_server(path, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        except (OSError, CommError) as error:
            raise WorkersError(f"cannot listen for the ranks: {error}") from None
        self._server.listen(listener, None)
        return ConnectInfo(path)

    def _start(self, command: list[str], env: dict[str, str], watchdog: Watchdog) -> ChildProcess:
        # Idle BLAS and OpenMP threads would spin on the ranks' cores.
        env = {**os.environ, "OMP_NUM_THREADS": "1", **env}
        try:
            with self._log.open("wb") as log:
                return ChildProcess(
                    command, watchdog, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
        except OSError as error:
            raise UnavailableError(f"{command[0]}: {error.strerror}") from None

    def _send(self, message: Message) -> None:
        for channel in self._channels:
            channel.send(message)

    def _receive(self, deadline: Deadline, late: str) -> tuple[Channel, Message]:
        while True:
            # Read before the queue, so that a worker's last message is not missed.
            has_ended, is_late = self._process.exit_code() is not None, deadline.expired
            with contextlib.suppress(queue.Empty):
                channel, message = self._events.get(timeout=_POLL_SECONDS)
                if message is not None:
                    return channel, message
                if isinstance(channel.error, Corrupted):
                    raise WorkersError(str(channel.error))
                has_ended = True
            if has_ended:
                raise WorkersError(self._why_ended())
            if is_late:
                raise WorkersError(late)
            if self._polls:
                self._send(Wake())

    def _why_ended(self) -> str:
        self._server.close()
        if (status := self._process.wait(_SECONDS_TO_END)) is None:
            return "a rank ended"
        lines = self._log.read_text(errors="replace").splitlines()
        lines = [line for line in lines if relay.ANNOUNCEMENT not in line]
        last = next((line.strip() for line in reversed(lines) if line.strip("-= \t")), "")
        return f"exit status {status}: {last}"
