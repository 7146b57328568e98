"""The launcher's side of another host: one ssh connection, and a thread that tends it."""

import random
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from commlib.runtime import addresses, ssh
from commlib.runtime.call import Call
from commlib.runtime.connection import Connection
from commlib.runtime.events import HOST_TROUBLE, Event, Exit, HostFailed, HostReady
from commlib.runtime.feeder import StdinForwarder
from commlib.runtime.layout import Share
from commlib.runtime.link import Link, Message, Say
from commlib.runtime.order import Order
from commlib.runtime.relay import OutputRelay
from commlib.runtime.watchdog import Watchdog
from commlib.status.record import FlightRecord

# An agent that is killing its ranks may be busy with that for six seconds.
_PATIENCE_AT_THE_END = 8.0
# An sshd drops some callers while more than ten log in, as all hosts do at a jump host.
_PAUSES_BETWEEN_LOGINS = (0.25, 0.5, 1.0, 2.0, 4.0)


class RemoteHost:
    """Reports HostReady or HostFailed, and once started an Exit for every rank, come what may."""

    def __init__(
        self,
        share: Share,
        report: Callable[[Event], None],
        relay: OutputRelay,
        call: Call | None,
        patience: float,
    ) -> None:
        self.share = share
        self.route: addresses.HostInfo | None = None
        """What the agent found, once it is ready."""
        self.lost: str | None = None
        """Why the link ended before the agent had said that no rank is left."""
        self.records: dict[int, FlightRecord] = {}
        self._report = report
        self._relay = relay
        self._call = call
        self._patience = patience
        self._pids: dict[int, int] = {}
        self._running: set[int] = set()
        self._open_streams: set[tuple[int, int]] = set()
        self._busy = False
        self._started = False
        self._finishing = threading.Event()
        self._done = False
        self._connections: list[Connection] = []  # All but the last were dropped at the login.
        self._feeder: StdinForwarder | None = None
        self._lock = threading.Lock()

    def connect(
        self, argv: list[str], script: bytes, request: addresses.JoinToken, watchdog: Watchdog
    ) -> None:
        def dial() -> None:
            connection = Connection(argv, self._patience)
            watchdog.guard(connection.session)
            connection.link.write(script)
            self._connections.append(connection)

        dial()
        self._thread = threading.Thread(
            target=self._tend, args=[request, dial], name="commlib-host", daemon=True
        )
        self._thread.start()

    @property
    def sessions(self) -> set[int]:
        return {connection.session for connection in self._connections}

    @property
    def _connection(self) -> Connection:
        return self._connections[-1]

    @property
    def _link(self) -> Link:
        return self._connection.link

    @property
    def progress(self) -> str:
        """How far a host that is not ready has come."""
        if self._link.greeted:
            return "it was still trying to reach the launcher"
        said = b"\n".join(connection.stderr for connection in self._connections)
        return ssh.last_words(said) or "ssh, or Python there, had not answered"

    def why_late(self, timeout: float) -> str:
        late = f"{self.share.host} was not ready within the start timeout of {timeout:g} s"
        return f"{late}: {self.progress}"

    def start(self, order: Order) -> None:
        with self._lock:
            if self.lost is not None:
                return  # It has been reported as failed.
            self._started = self._busy = True
            self._running = set(order.places)
        if self._call is not None:
            self._link.send_file(Say.CALL, self._call.descriptors(self.share.ranks[0])[0])
        self._link.send(Say.START, **order.fields())
        # A function's caller goes on afterwards, and keeps its input.
        if 0 in order.places and self._call is None and sys.__stdin__ is not None:
            self._feeder = StdinForwarder(partial(self._link.send, Say.INPUT))
            self._feeder.start()
        else:
            self._link.send(Say.INPUT)

    def send(self, number: int) -> None:
        if self._link.greeted:  # Until then a shell is reading.
            self._link.send(Say.SIGNAL, number=number)

    def rebind(self, first: int, width: int) -> None:
        if self._started:
            self._link.send(Say.REBIND, first=first, width=width)

    def has_unsent(self) -> bool:
        return self._thread.is_alive() and self._link.has_unsent

    def any_alive(self) -> bool:
        return self._busy

    def our_time(self, theirs: float) -> float:
        return self._link.our_time(theirs)

    def finish(self) -> None:
        """Have the agent kill what is left. `join` waits for that."""
        self._finishing.set()
        if self._started:
            self._link.send(Say.FINISH)
        self._link.wake()

    def join(self) -> None:
        self._thread.join()
        if self._feeder is not None:
            self._feeder.close()

    def close(self) -> None:
        """Once ssh has ended or has been killed."""
        for connection in self._connections:
            connection.close()

    def _tend(self, request: addresses.JoinToken, dial: Callable[[], None]) -> None:
        try:
            trouble = self._converse(request)
            for pause in _PAUSES_BETWEEN_LOGINS:
                if not (trouble and self._was_dropped_at_login()):
                    break
                self._connection.hang_up()
                if self._finishing.wait(random.uniform(pause / 2, pause)):
                    return
                dial()
                trouble = self._converse(request)
        except Exception as error:  # Such as a garbled link, or no room for a reply.
            trouble = str(error) or repr(error)
        if trouble is None:
            return
        host = self.share.host
        with self._lock:
            self.lost = trouble
        if not self._started:
            self._report(HostFailed(f"cannot start ranks on {host}: {trouble}"))
        # A rank that still ran is reported below. One that has exited may pass for a success.
        if any(rank not in self._running for rank, _ in self._open_streams):
            self._relay.lost.add(f"{host} was lost before all of its output had come")
        fell_silent = min(time.monotonic(), self._link.heard_at + self._link.beat)
        self._busy = False
        for rank in sorted(self._running):
            self._report(Exit(rank, self._pids.get(rank, 0), HOST_TROUBLE, fell_silent, trouble))

    def _converse(self, request: addresses.JoinToken) -> str | None:
        """Return when the link is of no more use, with the reason if that is too early."""
        link, prepared = self._link, False
        while self._started or not self._finishing.is_set():
            self._connection.step()
            for message in link.messages():
                self._hear(message)
            if self._done:
                self._connection.await_exit()  # Or sshd would log a broken connection.
                return None
            if link.greeted and not prepared:
                # Not before: the shell would have swallowed it.
                prepared = True
                link.send(
                    Say.PREPARE,
                    request=request.fields(),
                    patience=self._patience,
                    ranks=list(self.share.ranks),
                    call=self._call is not None,
                )
            if link.ended:
                return self._why_it_ended()
            limit = link.patience
            if self._finishing.is_set():
                limit = min(limit, _PATIENCE_AT_THE_END)
            if self.route is not None and link.silence > limit:
                return f"nothing was heard from the host for {limit:g} s"
        return None

    def _hear(self, message: Message) -> None:
        kind, fields, payload = message
        if kind is Say.OUTPUT:
            taken = partial(self._link.send, Say.TAKEN, size=len(payload))
            self._relay.feed(fields["rank"], fields["which"], payload, taken)
            if not payload:
                self._open_streams.discard((fields["rank"], fields["which"]))
        elif kind is Say.TAKEN and self._feeder is not None:
            self._feeder.taken(fields["size"])
        elif kind is Say.READY:
            self.route = addresses.HostInfo(**fields)
            self._connection.stderr = b""  # A banner says nothing of a later failure.
            self._report(HostReady(self.share.host))
        elif kind is Say.FAILED:
            text = f"cannot start ranks on {self.share.host}: {fields['message']}"
            self._report(HostFailed(text, fields["status"]))
        elif kind is Say.STARTED:
            self._pids = dict(fields["pids"])
            self._running = set(self._pids)
            self._open_streams = {(rank, which) for rank in self._pids for which in (0, 1)}
        elif kind is Say.REPLY and self._call is not None:
            self._call.replies[fields["rank"]].write(payload)
            self._call.replies[fields["rank"]].flush()
        elif kind is Say.EXIT:
            exit = Exit(**fields)
            self._running.discard(exit.rank)
            self._report(exit._replace(time=self.our_time(exit.time)))
        elif kind is Say.IDLE:
            self._busy = False
        elif kind is Say.DONE:
            self.records, self._done = dict(fields["records"]), True

    def _was_dropped_at_login(self) -> bool:
        return not self._link.greeted and ssh.was_dropped(self._connection.stderr)

    def _why_it_ended(self) -> str:
        status = self._connection.await_exit()
        if not self._link.greeted:
            return ssh.explain(self._connection.stderr, status)
        words = ssh.last_words(self._connection.stderr)
        return "the ssh connection or the agent ended" + (f" ({words})" if words else "")
