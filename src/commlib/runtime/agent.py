"""The agent: runs a host's workers for the driver, and kills them if the driver goes away.

On the driver's own host it is a thread. Elsewhere it is the command that ssh runs, or a task of a
cluster manager.
"""

import functools
import math
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import IO

from commlib._rpc import Channel, Message, ProtocolError
from commlib._rpc.channel import poll
from commlib._util.deadline import Deadline, join_all
from commlib.errors import CommError
from commlib.runtime import addresses, environment, protocol, sessions
from commlib.runtime.events import StartFailed, WorkerExited, WorkerReleased, WorkerStarted
from commlib.runtime.limits import allow_files
from commlib.runtime.placement import place
from commlib.runtime.process import ProcessSpec, WorkerProcess, explain_start_error
from commlib.runtime.protocol import StartWorker
from commlib.runtime.records import Records
from commlib.runtime.stdin import StdinPipe
from commlib.runtime.topology import read_topology
from commlib.runtime.watchdog import Watchdog

_SECONDS_TO_HEAR_THE_DRIVER = 60.0
_STOPPING_POLL_INTERVAL = 0.02


@dataclass
class _Entry:
    start: StartWorker
    process: WorkerProcess
    reply: IO[bytes] | None
    is_reported: bool = False
    kill_deadline: Deadline | None = None


class Agent:
    """Takes over `channel`. Until the driver sets a heartbeat timeout, `timeout` stands for it."""

    def __init__(self, channel: Channel, timeout: float = math.inf) -> None:
        self._channel = channel
        self._timeout = timeout
        self._next_heartbeat = math.inf
        self._suspended = False
        self._workers: dict[int, _Entry] = {}
        self._slots = 0
        self._unconsumed = 0
        self._resources = ExitStack()
        self._resources.callback(channel.close)
        self._records = self._resources.enter_context(closing(Records()))
        self._stdin = self._resources.enter_context(closing(StdinPipe()))
        self._wakeups, self._waker = map(self._resources.enter_context, socket.socketpair())
        self._waker.setblocking(False)
        self._place = functools.cache(functools.partial(place, read_topology()))

    def serve(self) -> None:
        """Return when the driver has gone or fallen silent, with no worker left."""
        with self._resources:
            try:
                while self._step():
                    pass
            finally:
                self._release(list(self._workers))

    def customize(self, spec: ProcessSpec) -> ProcessSpec:
        """Return how to start a worker. A cluster manager's agent may change it."""
        return spec

    def threads(self, default: int) -> int:
        """Return how many compute threads a worker should start."""
        return default

    @functools.cached_property
    def _watchdog(self) -> Watchdog:
        watchdog = Watchdog()
        self._resources.callback(watchdog.dismiss)
        return watchdog

    @functools.cached_property
    def _call(self) -> IO[bytes]:
        # It has no name: no other user can open it, and no crash leaves it behind.
        return self._resources.enter_context(tempfile.TemporaryFile())

    def _step(self) -> bool:
        """Wait for something to do, and do it. Return whether the driver is still there."""
        self._wait_and_forward_output()
        now = time.monotonic()
        try:
            messages = list(iter(self._channel.receive, None))
        except ProtocolError:
            raise
        except OSError:
            return False
        # After Ctrl-Z the driver is as silent as the workers are.
        if now - self._channel.heard_at > self._timeout and not self._suspended:
            return False
        for message in messages:
            try:
                self._handle(message)
            except (CommError, OSError) as error:
                self._channel.send(protocol.Unusable(str(error)))
        if size := self._stdin.flush():
            self._channel.send(protocol.Consumed(size))
        for entry in self._workers.values():
            if entry.process.exit_code is not None:
                self._report_exit(entry)
        self._release_stopped()
        if now >= self._next_heartbeat and not self._channel.has_unsent:
            self._next_heartbeat = now + protocol.heartbeat_interval(self._timeout)
            self._channel.send(protocol.Heartbeat())
        return True

    def _wait_and_forward_output(self) -> None:
        entries = self._workers.values()
        pipes = {pipe: entry for entry in entries for pipe in entry.process.pipes}
        events = {self._wakeups.fileno(): select.POLLIN} | self._channel.events | self._stdin.events
        if self._unconsumed < protocol.WINDOW:
            events |= dict.fromkeys(pipes, select.POLLIN)
        seconds = protocol.heartbeat_interval(self._timeout)
        if any(entry.kill_deadline for entry in entries):
            seconds = _STOPPING_POLL_INTERVAL
        ready = poll(events, seconds, self._channel.flush_at)
        if self._wakeups.fileno() in ready:
            self._wakeups.recv(4096)
        self._channel.flush()
        for pipe in ready & pipes.keys():
            self._forward(pipes[pipe], [pipe])

    def _handle(self, message: Message | None) -> None:
        match message:
            case protocol.Prepare(token, timeout):
                self._timeout, self._next_heartbeat = timeout, 0.0
                self._channel.send(protocol.Ready(addresses.probe(token)))
            case protocol.CallPart(data):
                self._call.write(data)
                self._call.flush()
            case StartWorker():
                self._start(message)
            case protocol.Input(data):
                self._stdin.write(data)
            case protocol.Consumed(size):
                self._unconsumed -= size
            case protocol.SendSignal(workers, number):
                self._suspended = number == signal.SIGSTOP
                sessions.send(self._sessions(workers), number)
                self._channel.send(protocol.SignalSent())
            case protocol.StopWorkers(workers, number, grace):
                self._stop(workers, number, grace)

    def _start(self, start: StartWorker) -> None:
        allow_files(len(self._workers) + 1)
        if start.bind:
            self._divide_cores(start.slots)
        cpus, threads = self._place(self._slots if start.bind else start.slots)[start.slot]
        given = {os.fsdecode(name): os.fsdecode(value) for name, value in start.env.items()}
        given |= self._records.variables(start.worker)
        env = environment.worker_environment(given, self.threads(threads))
        spec = ProcessSpec(list(map(os.fsdecode, start.command)), env, subprocess.DEVNULL)
        try:
            with ExitStack() as on_error, ExitStack() as theirs:
                reply = None
                if start.has_call:
                    reply = on_error.enter_context(tempfile.TemporaryFile())
                    spec = spec._replace(pass_fds=(self._call.fileno(), reply.fileno()))
                    env[environment.CALL_FILES] = " ".join(map(str, spec.pass_fds))
                if start.stdin == "inherited":
                    spec = spec._replace(stdin=None)
                elif start.stdin == "forwarded":
                    spec = spec._replace(stdin=(pipe := self._stdin.open()))
                    theirs.callback(os.close, pipe)
                spec = self.customize(spec)
                process = WorkerProcess(
                    spec, cpus if start.bind else None, self._watchdog, self._wake
                )
                on_error.pop_all()
        except OSError as error:
            self._records.discard(start.worker)
            message, status = explain_start_error(error, spec.command[0])
            self._channel.send(StartFailed(start.worker, message, status))
        else:
            self._workers[start.worker] = _Entry(start, process, reply)
            self._channel.send(WorkerStarted(start.worker, process.pid))

    def _divide_cores(self, slots: int) -> None:
        """If the host has more slots than before, move its workers to fewer cores."""
        bound = [entry for entry in self._workers.values() if entry.start.bind]
        if slots > self._slots or not bound:
            self._slots = slots
            for entry in bound:
                sessions.confine(entry.process.pid, self._place(slots)[entry.start.slot].cpus)

    def _stop(self, workers: list[int], number: int | None, grace: float) -> None:
        for worker in workers:
            if worker in self._workers:
                self._workers[worker].kill_deadline = Deadline(grace)
            else:
                self._channel.send(WorkerReleased(worker))
        if number is not None:
            sessions.send(self._sessions(workers), number)
            sessions.send(self._sessions(workers), signal.SIGCONT)  # or it acts on no signal

    def _release_stopped(self) -> None:
        deadlines = {w: e.kill_deadline for w, e in self._workers.items() if e.kill_deadline}
        if deadlines:
            # A wrapper script dies at once, but the worker behind it gets the grace period too.
            alive = sessions.occupied(self._sessions(deadlines))
            pids = {worker: self._workers[worker].process.pid for worker in deadlines}
            self._release(
                [w for w, due in deadlines.items() if pids[w] not in alive or due.expired]
            )

    def _release(self, workers: list[int]) -> None:
        if not workers:
            return
        sessions.kill(self._sessions(workers))
        # A process that is stuck in the kernel outlasts SIGKILL, and must not hang the agent.
        join_all([self._workers[worker].process.waiter for worker in workers], 1)
        for worker in workers:
            entry = self._workers.pop(worker)
            self._report_exit(entry)
            # One read empties a pipe. Its end may never come, if a daemon has it open.
            self._forward(entry, entry.process.pipes)
            entry.process.close()
            self._records.discard(worker)
            self._channel.send(WorkerReleased(worker))

    def _report_exit(self, entry: _Entry) -> None:
        if entry.is_reported:
            return
        entry.is_reported = True
        worker, process = entry.start.worker, entry.process
        for _ in range(2):  # The first read empties a pipe, and the second finds its end.
            self._forward(entry, process.pipes)
        if entry.reply is not None:
            parts = protocol.split_file(entry.reply)
            self._channel.send_each(protocol.ReplyPart(worker, part) for part in parts)
        code = -int(signal.SIGKILL) if process.exit_code is None else process.exit_code
        printed, record = process.traceback.exception(), self._records.read(worker)
        self._channel.send(WorkerExited(worker, process.pid, code, printed, record=record))

    def _forward(self, entry: _Entry, pipes: Iterable[int]) -> None:
        for stream, data in filter(None, map(entry.process.read, list(pipes))):
            self._unconsumed += len(data)
            self._channel.send(protocol.Output(entry.start.worker, stream, data))

    def _sessions(self, workers: Iterable[int]) -> set[int]:
        return {self._workers[each].process.pid for each in workers if each in self._workers}

    def _wake(self) -> None:
        with suppress(OSError):  # Either a wake-up is pending already, or the agent has ended.
            self._waker.send(b"!", socket.MSG_NOSIGNAL)


def main() -> None:
    """Be the agent at the far end of ssh."""
    channel = Channel((os.dup(0), os.dup(1)))
    # Nothing else in this process, nor any that it starts, may touch the connection.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    channel.greet()
    channel.send(protocol.Heartbeat())
    Agent(channel, _SECONDS_TO_HEAR_THE_DRIVER).serve()
