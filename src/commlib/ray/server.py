"""The driver's end of the actors' encrypted connections, for calls, results, logs and output."""

import io
import itertools
import queue
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from commlib._rpc import Channel, Message, ProtocolError, Server
from commlib._util.deadline import Deadline
from commlib.ray.protocol import Done, Get, Handle, Log, Part, Put
from commlib.ray.serialization import Serialized, serialize
from commlib.runtime import addresses
from commlib.runtime.events import WorkerStarted
from commlib.runtime.job import Job
from commlib.runtime.output import OutputRelay
from commlib.runtime.protocol import Consumed, Output, split

_SECONDS_FOR_LAST_OUTPUT = 1.0


class ActorServer:
    """Holds values on their way to and from the actors, in place of Ray's object store.

    Any thread may call its methods.
    """

    def __init__(self, job: Job) -> None:
        settings = job.settings()
        listener, endpoints = addresses.listen(settings, remote=True, local=False)
        self.token = addresses.JoinToken.new(endpoints, settings)
        self.logs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        """The pickles of what the workers pass to `ray_logger.log`."""
        self._numbers = itertools.count()
        self._values: dict[int, bytes] = {}
        self._parts: dict[Channel, io.BytesIO] = defaultdict(io.BytesIO)
        self._forwarders: dict[Channel, int] = {}
        self._output = OutputRelay(job, lambda: None)
        self._server = Server(self._on_message, self._on_close)
        self._server.listen(listener, self.token.secret)

    def put(self, value: Any) -> Handle:
        """Offer the actors a value, until `take` is called for it."""
        data, references = serialize(value)
        return Handle(self._keep(data), references)

    def take(self, handle: Handle) -> Serialized:
        """Remove a value, and return it. This still works after `close`."""
        return Serialized(self._values.pop(handle.number), handle.references)

    @contextmanager
    def offering(self, value: Any) -> Iterator[Handle]:
        handle = self.put(value)
        try:
            yield handle
        finally:
            self.take(handle)

    def call(self, function: Callable[[], object]) -> None:
        """Have the server's thread run `function`, which must not wait."""
        self._server.call(function)

    def close(self) -> None:
        """Call it once, after the actors were killed. It shows the last of their output."""
        deadline = Deadline(_SECONDS_FOR_LAST_OUTPUT)
        while self._forwarders and not deadline.expired:
            deadline.pause(0.005)
        self._server.close()
        self._output.finish(lambda: False)

    def _keep(self, data: bytes) -> int:
        number = next(self._numbers)
        self._values[number] = data
        return number

    def _on_message(self, channel: Channel, message: Message) -> None:
        match message:
            case Part(data):
                self._parts[channel].write(data)
            case Get(number):
                if (value := self._values.get(number)) is None:
                    raise ProtocolError("the driver has given that call up")
                channel.send_each(itertools.chain(map(Part, split(value)), [Done()]))
            case Put():
                channel.send(Done(self._keep(self._parts.pop(channel).getvalue())))
            case Log():
                self.logs.put(self._parts.pop(channel).getvalue())
                channel.send(Done())
            case WorkerStarted(worker):
                self._forwarders[channel] = worker
                self._output.open(worker)
            case Output(worker, stream, data):
                self._output.feed(worker, stream, data, partial(channel.send, Consumed(len(data))))

    def _on_close(self, channel: Channel) -> None:
        self._parts.pop(channel, None)
        if channel in self._forwarders:
            self._output.close(self._forwarders[channel])
            del self._forwarders[channel]
