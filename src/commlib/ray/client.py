"""An actor's end of its encrypted connection to the driver."""

import io
import itertools
import math
import os
import threading
from collections.abc import Iterable
from typing import Any

import ray.cloudpickle

from commlib._rpc import Channel, Message
from commlib._util.deadline import Deadline
from commlib.ray.protocol import Done, Get, Handle, Log, Part, Put
from commlib.ray.serialization import Serialized, deserialize, serialize
from commlib.runtime import addresses
from commlib.runtime.protocol import split


class DriverClient:
    """It connects at its first use. Any thread may call its methods."""

    def __init__(self, token: addresses.JoinToken) -> None:
        self.token = token
        self._forget_channel()
        # A forked child may log too, and cannot use its parent's TLS session.
        os.register_at_fork(after_in_child=self._forget_channel)

    def get(self, handle: Handle) -> Any:
        return deserialize(*self.fetch(handle))

    def fetch(self, handle: Handle) -> Serialized:
        return Serialized(self._request([Get(handle.number)])[0], handle.references)

    def put(self, value: Any) -> Handle:
        return self.send(serialize(value))

    def send(self, value: Serialized) -> Handle:
        done = self._request(itertools.chain(map(Part, split(value.data)), [Put()]))[1]
        return Handle(done.number, value.references)

    def log(self, info: Any) -> None:
        # No call of Ray's goes with it, so Ray keeps any object that it refers to.
        self._request([*map(Part, split(ray.cloudpickle.dumps(info))), Log()])

    def _forget_channel(self) -> None:
        self._channel: Channel | None = None
        self._lock = threading.Lock()

    def _request(self, messages: Iterable[Message]) -> tuple[bytes, Done]:
        with self._lock:
            # After an error, the connection may be in the middle of a value.
            channel, self._channel = self._channel or addresses.dial_driver(self.token), None
            try:
                channel.send_each(messages)
                # If the driver goes away, Ray kills this actor.
                data, deadline = io.BytesIO(), Deadline(math.inf)
                while isinstance(answer := channel.expect(Message, deadline), Part):
                    data.write(answer.data)
            except BaseException:
                channel.close()
                raise
            self._channel = channel
        assert isinstance(answer, Done)
        return data.getvalue(), answer
