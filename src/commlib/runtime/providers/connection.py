"""The driver's end of the connection to one agent."""

import dataclasses
import io
import math
import os
import threading
from collections import defaultdict
from functools import partial

from commlib._rpc import Channel, Message
from commlib.runtime import protocol
from commlib.runtime.events import (
    HostLost,
    HostReady,
    StartFailed,
    WorkerExited,
    WorkerReleased,
    WorkerStarted,
)
from commlib.runtime.providers.base import JobContext, WorkerSpec
from commlib.runtime.stdin import StdinForwarder

# An agent that is killing a process that is stuck in the kernel is busy for six seconds.
_TIMEOUT_WHILE_KILLING = 8.0


class AgentConnection:
    """Turns the agent's messages into events. Only the provider's server thread uses it."""

    def __init__(self, host: str, channel: Channel) -> None:
        self.host = host
        self.channel = channel
        self.trouble: str | None = None
        """Why the agent is of no more use, though its connection is open."""
        self.signal_sent = threading.Event()
        self._context: JobContext | None = None
        self._timeout = math.inf
        self._is_ready = False
        self._has_call = False
        self._now = self._next_heartbeat = self._silent_since = self._heard_at = 0.0
        self._kill_at: dict[int, float] = {}
        self._exited: set[int] = set()
        self._open_streams: dict[int, set[int]] = {}
        self._replies: dict[int, io.BytesIO] = defaultdict(io.BytesIO)
        self._stdin: StdinForwarder | None = None
        self._unacknowledged = 0

    def prepare(self, context: JobContext, timeout: float) -> None:
        self._context, self._timeout = context, timeout
        self.channel.send(protocol.Prepare(context.token, timeout))

    def start(self, message: protocol.StartWorker) -> None:
        if self._context is not None and not self._has_call:
            self._has_call = True
            parts = protocol.split(self._context.job.call or b"")
            self.channel.send_each(map(protocol.CallPart, parts))
        self.channel.send(message)
        if message.stdin == "forwarded":
            self._stdin = StdinForwarder(lambda data: self.channel.send(protocol.Input(data)))

    def stop(self, workers: list[int], number: int | None, grace: float) -> None:
        self._kill_at |= dict.fromkeys(workers, self._now + grace)
        self.channel.send(protocol.StopWorkers(workers, number and int(number), grace))

    def needs_poll(self, now: float) -> bool:
        """From any thread. An agent that may be silent for ever needs only its heartbeats."""
        is_timed = self._timeout < math.inf or bool(self._kill_at)
        return is_timed or self.trouble is not None or now >= self._next_heartbeat

    def poll(self, now: float) -> None:
        """Send a heartbeat if one is due, and set `trouble` if the agent is silent."""
        self._now = now
        if self.channel.heard_at != self._heard_at or not self._is_ready:
            self._heard_at, self._silent_since = self.channel.heard_at, now
        limit = self._timeout
        if min(self._kill_at.values(), default=math.inf) <= now:
            limit = min(limit, _TIMEOUT_WHILE_KILLING)
        if now - self._silent_since > limit:
            self.trouble = f"nothing was heard from the host for {limit:g} s"
        if now >= self._next_heartbeat and not self.channel.has_unsent:
            self._next_heartbeat = now + protocol.heartbeat_interval(self._timeout)
            self.channel.send(protocol.Heartbeat())

    def handle(self, message: Message) -> None:
        if (context := self._context) is None:
            return
        match message:
            case protocol.Ready(info):
                self._is_ready = True
                context.report(HostReady(self.host, info))
            case protocol.Unusable(reason):
                self.trouble = reason
            case WorkerStarted(worker):
                self._open_streams[worker] = {0, 1}
                context.report(message)
            case protocol.Output(worker, stream, data):
                context.output.feed(worker, stream, data, partial(self._acknowledge, len(data)))
                if not data:
                    self._open_streams[worker].discard(stream)
            case protocol.Consumed(size) if self._stdin is not None:
                self._stdin.consumed(size)
            case protocol.SignalSent():
                self.signal_sent.set()
            case protocol.ReplyPart(worker, data):
                self._replies[worker].write(data)
            case StartFailed():
                context.report(message)
            case WorkerExited(worker):
                self._exited.add(worker)
                reply = self._replies.pop(worker, io.BytesIO()).getvalue()
                context.report(dataclasses.replace(message, reply=reply))
            case WorkerReleased(worker):
                self._kill_at.pop(worker, None)
                self._open_streams.pop(worker, None)
                self._exited.discard(worker)
                context.report(message)

    def report_loss(self, reason: str) -> None:
        if (context := self._context) is None:
            return  # The driver has not asked for this host yet.
        # A worker that still ran counts as a failure. One that has exited may pass for a success.
        if any(self._open_streams[worker] for worker in self._exited):
            context.output.lost.add(f"{self.host} was lost before all of its output had come")
        silence = self._now - self._silent_since - protocol.heartbeat_interval(self._timeout)
        context.report(HostLost(self.host, reason, max(0.0, silence)))

    def close(self) -> None:
        if self._stdin is not None:
            self._stdin.close()

    def _acknowledge(self, size: int) -> None:
        """On the output's thread. A message for each piece would double the cost of a line."""
        self._unacknowledged += size
        if self._unacknowledged >= protocol.WINDOW // 4:
            self.channel.send(protocol.Consumed(self._unacknowledged))
            self._unacknowledged = 0


def start_message(
    worker: WorkerSpec, stdin: protocol.Stdin, has_call: bool
) -> protocol.StartWorker:
    command = list(map(os.fsencode, worker.command))
    env = {os.fsencode(name): os.fsencode(value) for name, value in worker.env.items()}
    return protocol.StartWorker(
        worker.id, worker.slot, worker.slots, command, worker.bind, stdin, has_call, env
    )
