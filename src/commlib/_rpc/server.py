"""A thread that serves channels: those that prove the secret to it, and those that it is given."""

from __future__ import annotations

import logging
import math
import queue
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .._util.deadline import Deadline
from . import handshake
from .channel import Channel, poll
from .handshake import Handshake, KeyLookup
from .message import Message
from .tls import WrongSecret

MAX_PENDING = 128
"""Connections that may be in the handshake at once. One more drops the oldest."""

_FLUSH_SECONDS = 2.0
# So that a peer that never pauses does not keep the others waiting.
_MESSAGES_PER_STEP = 64
_SECONDS_BETWEEN_LOOKUPS = 0.005


def _ignore(*_: object) -> None:
    pass


class Server:
    """Calls `on_message` and `on_close` on its own thread, which starts at once.

    If `on_message` raises, that channel is dropped, and its `error` says why. An exception from any
    other callback is logged, and the server goes on. Other threads may use `listen`, `attach`,
    `call` and `close`, and may send on any channel.
    """

    def __init__(
        self,
        on_message: Callable[[Channel, Message], object] = _ignore,
        on_close: Callable[[Channel], object] = _ignore,
        on_wrong_secret: Callable[[], object] = _ignore,
    ) -> None:
        self._on_message = on_message
        self._on_close = on_close
        self._on_wrong_secret = on_wrong_secret
        self._listener: socket.socket | None = None
        self._key: bytes | KeyLookup | None = b""
        self._pending: dict[Handshake, Deadline] = {}
        self._trusted: dict[Channel, None] = {}  # Ordered, oldest first.
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._wakeups, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="commlib-rpc", daemon=True)
        self._thread.start()

    def listen(self, listener: socket.socket, key: bytes | KeyLookup | None) -> None:
        """Take over `listener`, and serve the connections to it that prove `key`.

        A Unix socket in a folder that only this user can enter needs none, as a pipe does not.
        """
        assert key is not None or listener.family == socket.AF_UNIX
        listener.setblocking(False)
        self._key, self._listener = key, listener
        self._wake()

    def attach(self, channel: Channel) -> Channel:
        """Serve a channel that needs no handshake, such as a child's pipes, and return it."""
        self.call(lambda: self._trust(channel))
        return channel

    def call(self, function: Callable[[], object]) -> None:
        """Have the server's thread run `function`, once it has read what has arrived."""
        self._calls.put(function)
        self._wake()

    def close(self) -> None:
        """Deliver what is still unsent, and close every channel, with no call of `on_close`."""
        self.call(self._begin_closing)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def stop_listening(self) -> None:
        """Free the port, and drop the connections that are still in the handshake."""
        if self._listener is not None:
            self._listener.close()
            self._listener = None
        for pending in list(self._pending):
            self._refuse(pending)

    def drop(self, channel: Channel) -> None:
        """Close a channel, and call `on_close`."""
        channel.close()
        if channel in self._trusted:
            del self._trusted[channel]
            _logging_errors(lambda: self._on_close(channel))

    def _refuse(self, pending: Handshake) -> None:
        del self._pending[pending]
        pending.close()

    def _wake(self) -> None:
        with suppress(OSError):  # Either a wake-up is pending already, or the server has ended.
            self._waker.send(b"!", socket.MSG_NOSIGNAL)

    def _trust(self, channel: Channel) -> None:
        channel.on_backlog = self._wake
        self._trusted[channel] = None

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
            self._wakeups.close()
            self._waker.close()
            for channel in self._trusted:
                channel.close()
            # The owner's methods would form a cycle, which keeps all that it holds in memory.
            self._on_message = self._on_close = self._on_wrong_secret = _ignore

    def _step(self, seconds: float | None) -> None:
        for channel in [c for c in self._trusted if c.closed]:
            self.drop(channel)
        listener = self._listener
        channels = {channel: channel.events for channel in self._trusted}
        handshakes = {pending: pending.events for pending in self._pending}
        events = {each.fileno(): select.POLLIN for each in (self._wakeups, listener) if each}
        for wanted in (*channels.values(), *handshakes.values()):
            events |= wanted
        is_looking_up = any(pending.awaits_key for pending in handshakes)
        due = min((channel.flush_at for channel in channels), default=math.inf)
        ready = poll(events, _SECONDS_BETWEEN_LOOKUPS if is_looking_up else seconds, due)

        for channel, wanted in channels.items():
            if not ready.isdisjoint(wanted) or channel.flush_at <= time.monotonic():
                self._advance(channel)
        for pending, wanted in handshakes.items():
            if pending in self._pending and (pending.awaits_key or not ready.isdisjoint(wanted)):
                self._authenticate(pending)
        if listener and listener.fileno() in ready:
            self._accept(listener)
        if self._wakeups.fileno() in ready:
            self._wakeups.recv(4096)
            while not self._calls.empty():
                _logging_errors(self._calls.get())
        for pending in [each for each, deadline in self._pending.items() if deadline.expired]:
            self._refuse(pending)

    def _accept(self, listener: socket.socket) -> None:
        if len(self._pending) >= MAX_PENDING:
            self._refuse(next(iter(self._pending)))
        try:
            connection = listener.accept()[0]
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            # Out of descriptors. The listener stays readable, so make room or else pause.
            if self._pending:
                self._refuse(next(iter(self._pending)))
            else:
                time.sleep(0.05)
            return
        if self._key is None:
            self._trust(Channel(connection))
            return
        pending = Handshake(connection, self._key, is_server=True)
        self._pending[pending] = Deadline(handshake.TIME_LIMIT)

    def _advance(self, channel: Channel) -> None:
        try:
            channel.flush()
            for _ in range(_MESSAGES_PER_STEP):
                if channel not in self._trusted or (message := channel.receive()) is None:
                    break
                self._on_message(channel, message)
        except Exception as error:
            # Nothing that one peer sends may stop the server.
            if not isinstance(error, OSError):
                logging.getLogger("commlib").exception("a control message could not be handled")
            channel.error = error
            self.drop(channel)

    def _authenticate(self, pending: Handshake) -> None:
        try:
            channel = pending.advance()
        except Exception as error:
            if not isinstance(error, OSError):
                logging.getLogger("commlib").exception("a handshake could not be handled")
            if isinstance(error, WrongSecret):
                _logging_errors(self._on_wrong_secret)
            self._refuse(pending)
        else:
            if channel is not None:
                del self._pending[pending]
                self._trust(channel)


def _logging_errors(callback: Callable[[], object]) -> None:
    # If the server's thread ended, whoever waits for one of its channels would wait for ever.
    try:
        callback()
    except Exception:
        logging.getLogger("commlib").exception("a callback of the control server raised")
