"""A thread that accepts connections, and passes on the frames of those that prove the secret."""

import queue
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from commlib._rpc import handshake
from commlib._util.deadline import Deadline
from commlib.runtime.old_channel import Channel, Frame

MAX_PENDING = 128
"""Connections that may be in the handshake at once. One more pushes out the oldest."""

_FLUSH_SECONDS = 2.0


class _Pending(NamedTuple):
    challenge: bytes
    deadline: Deadline


class Server:
    """Calls `on_frame` and `on_close` on its own thread.

    Once started, only `call` and `close` are for other threads.
    """

    def __init__(
        self,
        listener: socket.socket,
        key: bytes,
        on_frame: Callable[[Channel, Frame], None],
        on_close: Callable[[Channel], None],
    ) -> None:
        listener.setblocking(False)
        self.accepting = False
        self.wrong_secrets = 0
        self._listener = listener
        self._key = key
        self._on_frame = on_frame
        self._on_close = on_close
        self._pending: dict[Channel, _Pending] = {}
        self._trusted: set[Channel] = set()
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="commlib-hub", daemon=True)

    def attach(self) -> Channel:
        """Before `start`: return a trusted connection from within this process."""
        ours, theirs = socket.socketpair()
        self._trusted.add(Channel(ours))
        return Channel(theirs)

    def start(self) -> None:
        self._thread.start()

    def call(self, function: Callable[[], None]) -> None:
        """Have the server's thread run `function`."""
        self._calls.put(function)
        with suppress(OSError):  # Either the bell is ringing already, or the server has ended.
            self._ringer.send(b"!", socket.MSG_NOSIGNAL)

    def close(self) -> None:
        """Deliver what is still unsent, and close every socket."""
        self.call(self._begin_closing)
        self._thread.join()
        self._ringer.close()

    def stop_listening(self) -> None:
        """Free the port, and drop those who are still in the handshake."""
        self.accepting = False
        self._listener.close()
        for channel in list(self._pending):
            self.drop(channel)

    def drop(self, channel: Channel) -> None:
        channel.close()
        self._pending.pop(channel, None)
        if channel in self._trusted:
            self._trusted.remove(channel)
            self._on_close(channel)

    def _begin_closing(self) -> None:
        self._closing = True

    def _serve(self) -> None:
        try:
            while not self._closing:
                self._step(1.0 if self._pending else None)
            self.stop_listening()
            deadline = Deadline(_FLUSH_SECONDS)
            while any(c.has_unsent for c in self._trusted) and not deadline.expired:
                self._step(0.1)
        finally:
            self.stop_listening()
            self._bell.close()
            for channel in self._trusted:
                channel.close()

    def _step(self, seconds: float | None) -> None:
        channels = {c.socket.fileno(): c for c in (*self._trusted, *self._pending)}
        poller = select.poll()
        poller.register(self._bell, select.POLLIN)
        if self.accepting:
            poller.register(self._listener, select.POLLIN)
        for descriptor, channel in channels.items():
            poller.register(descriptor, channel.events)
        ready = dict(poller.poll(None if seconds is None else seconds * 1000))

        for descriptor, channel in channels.items():
            if descriptor in ready:
                self._advance(channel)
        if self.accepting and self._listener.fileno() in ready:
            self._accept()
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
            while not self._calls.empty():
                self._calls.get()()
        for channel in [c for c, pending in self._pending.items() if pending.deadline.expired]:
            self.drop(channel)

    def _accept(self) -> None:
        if len(self._pending) >= MAX_PENDING:
            self.drop(next(iter(self._pending)))
        try:
            channel = Channel(self._listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            # Out of descriptors. The listener stays readable, so make room or else pause.
            if self._pending:
                self.drop(next(iter(self._pending)))
            else:
                time.sleep(0.05)
            return
        challenge = handshake.challenge()
        self._pending[channel] = _Pending(challenge, Deadline(handshake.TIME_LIMIT))
        channel.write(challenge)

    def _advance(self, channel: Channel) -> None:
        channel.flush()
        try:
            if channel in self._pending:
                self._authenticate(channel)
            while channel in self._trusted and (frame := channel.receive()):
                self._on_frame(channel, frame)
        except (OSError, ValueError, KeyError, TypeError):
            # It has gone, or sent fields that make no sense. Neither may stop the server.
            self.drop(channel)

    def _authenticate(self, channel: Channel) -> None:
        response = channel.read(handshake.RESPONSE_SIZE)
        if response is None:
            return
        if not response.startswith(handshake.MAGIC):
            self.drop(channel)
            return
        verdict = handshake.verify(self._key, self._pending.pop(channel).challenge, response)
        channel.write(verdict)
        if verdict == handshake.REFUSAL:
            self.wrong_secrets += 1
            self.drop(channel)
        else:
            self._trusted.add(channel)
