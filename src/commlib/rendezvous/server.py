"""The rendezvous server: collects every rank's address, and sends the table to all.

It is a thread of the launcher, or else of rank 0.
"""

import dataclasses
import socket
import time

from commlib._rpc import Channel, Message, ProtocolError, Server
from commlib._rpc.handshake import KeyLookup
from commlib._rpc.tls import Corrupted
from commlib._util import log
from commlib._util.text import name_ranks
from commlib.rendezvous.exit_report import ExitReport
from commlib.rendezvous.protocol import Failure, Hello, Missing, Part, QueryMissing, TimedOut
from commlib.rendezvous.round import Round


class RendezvousServer:
    """Runs one round for each `init`. It takes over `listener`.

    Rounds have no numbers: a rank joins the one that is open. Counts of calls would differ from
    then on if an `init` failed on only some ranks.

    `advice` says what to do about a rank with another secret, where users supply the secret.
    """

    def __init__(
        self, listener: socket.socket, key: bytes | KeyLookup, size: int, advice: str = ""
    ) -> None:
        self.exit_reports: dict[int, ExitReport] = {}
        self._listener, self._key, self._size = listener, key, size
        self._open: Round | None = Round(size)
        self._places: dict[Channel, tuple[Round, int]] = {}
        self._latest_rounds: dict[int, Round] = {}
        self._first_exit: Failure | None = None
        self._once = False
        self._advice = advice
        self._wrong_secrets = 0
        self._server = Server(self._on_message, self._on_close, self._on_wrong_secret)

    def serve_job(self) -> None:
        """Run round after round, until closed."""
        self._server.listen(self._listener, self._key)

    def serve_once(self) -> Channel:
        """Run one round, and return the connection through which rank 0 joins it."""
        self._once = True
        ours, theirs = socket.socketpair()
        self._server.attach(Channel(ours))
        return Channel(theirs)

    def report_exit(self, rank: int) -> None:
        """Fail every round, now or later, because this rank's process has ended."""
        self._server.call(lambda: self._on_exit(rank))

    def close(self) -> None:
        self._server.close()
        self._listener.close()

    def _on_message(self, channel: Channel, message: Message) -> None:
        match message, self._places.get(channel):
            case ExitReport() as report, _:
                lost = report.lost if report.exception else self._lost_in_init(report.rank)
                received = dataclasses.replace(report, lost=lost, time=time.monotonic())
                self.exit_reports.setdefault(report.rank, received)
                self._server.drop(channel)
            case Hello(rank, size), None:
                self._on_hello(channel, rank, size)
            case Part(data), (current, rank):
                current.contribute(rank, data)
            case QueryMissing(), (current, _):
                channel.send(Missing(name_ranks(current.missing()) + self._hint()))
            case TimedOut(seconds), (current, _):
                self._on_timeout(current, seconds)
            case _:
                raise ProtocolError(f"a rank sent an unexpected {type(message).__name__}")

    def _lost_in_init(self, rank: int) -> list[int]:
        """A rank may catch the error of its latest `init`, and exit with no exception."""
        return self._latest_rounds[rank].lost_by(rank) if rank in self._latest_rounds else []

    def _on_hello(self, channel: Channel, rank: int, size: int) -> None:
        current = self._open
        if current is None:
            # It is early for the next init, and will find that one's server by trying again.
            self._server.drop(channel)
            return
        self._latest_rounds[rank] = current
        if failure := self._check(current, rank, size):
            self._fail(current, failure)
            channel.send(failure)
            return
        current.admit(rank, channel)
        self._places[channel] = current, rank
        if current.full:
            self._open_next()
            current.start()
        elif self._once:
            # Only now, so that the round cannot fail before rank 0 is in it.
            self.serve_job()

    def _check(self, current: Round, rank: int, size: int) -> Failure | None:
        """Return why this rank cannot join, if it cannot."""
        if size != self._size or not 0 <= rank < size:
            owner = "rank 0" if self._once else "the launcher"
            return Failure(
                "other",
                f"the ranks disagree on WORLD_SIZE: rank {rank} has {size}, and {owner} has "
                f"{self._size}. If these are two jobs, give each its own MASTER_PORT.",
            )
        if rank in current.members:
            return Failure(
                "other",
                f"two callers of init both claim RANK={rank}. Each process needs its own RANK, "
                "and may be in only one init at a time.",
            )
        return self._first_exit

    def _on_timeout(self, current: Round, seconds: float) -> None:
        missing = current.missing()
        verb = "go on with" if current.full else "reach"
        message = f"{name_ranks(missing)} did not {verb} init within {seconds:g} s{self._hint()}"
        if self._wrong_secrets and self._advice:
            message += f". {self._advice}"
        self._fail(current, Failure("timeout", message, tuple(missing)))

    def _on_close(self, channel: Channel) -> None:
        # Every rank also closes after the last allgather. The failure is then queued behind the
        # result, and nobody reads it.
        if place := self._places.pop(channel, None):
            current, rank = place
            failure = Failure("lost", f"rank {rank} died or left during init", (rank,))
            if isinstance(channel.error, Corrupted):
                failure = Failure("other", f"rank {rank} was cut off in init: {channel.error}")
            self._fail(current, failure)

    def _on_wrong_secret(self) -> None:
        # It may be a stranger, who must be able neither to end the job nor to fill its log.
        self._wrong_secrets += 1
        if self._wrong_secrets == 1 and self._advice:
            text = "rank 0 refused a connection with a wrong secret, and goes on waiting. %s"
            log.logger.warning(text, self._advice)

    def _on_exit(self, rank: int) -> None:
        # Later exits mostly follow from the first, so only that one is named.
        if self._first_exit is None:
            message = f"rank {rank} exited, so init cannot complete"
            self._first_exit = Failure("lost", message, (rank,))
        for current in {current for current, _ in self._places.values()}:
            self._fail(current, self._first_exit)

    def _fail(self, current: Round, failure: Failure) -> None:
        if current is self._open:
            self._open_next()
        current.fail(failure)

    def _open_next(self) -> None:
        # This comes before any rank hears the outcome, so that its next init joins a new round.
        if self._once:
            self._open = None
            self._server.stop_listening()
        else:
            self._open = Round(self._size)

    def _hint(self) -> str:
        count = self._wrong_secrets
        return f" (connections refused for a wrong secret: {count})" if count else ""
