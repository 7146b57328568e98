"""The place where ranks meet: a thread of the launcher, or else of rank 0."""

import socket

from commlib._util.text import name_ranks
from commlib.errors import CommError, CommTimeoutError, PeerLostError
from commlib.rendezvous.channel import Channel, Frame, Kind
from commlib.rendezvous.exit_report import ExitReport
from commlib.rendezvous.frame_server import Server
from commlib.rendezvous.network import is_within_host
from commlib.rendezvous.round import Round, send_failure


class RendezvousServer:
    """Seats ranks in meetings, one for each `init`. It takes over `listener`.

    Meetings have no numbers: a rank joins the one that is forming. Counts of calls would drift
    apart for good as soon as an `init` failed on only some ranks.
    """

    def __init__(self, listener: socket.socket, key: bytes, size: int) -> None:
        self.exit_reports: dict[int, ExitReport] = {}
        self._size = size
        self._server = Server(listener, key, self._on_frame, self._on_close)
        self._forming: Round | None = Round(size)
        self._seats: dict[Channel, tuple[Round, int]] = {}
        self._exit: PeerLostError | None = None
        self._once = False

    def serve_job(self) -> None:
        """Hold meeting after meeting, until closed."""
        self._server.accepting = True
        self._server.start()

    def serve_once(self) -> Channel:
        """Hold one meeting, and return the connection through which rank 0 joins it."""
        self._once = True
        channel = self._server.attach()
        self._server.start()
        return channel

    def report_exit(self, rank: int) -> None:
        """Let nobody wait, now or later, for a rank whose process has ended."""
        self._server.call(lambda: self._on_exit(rank))

    def close(self) -> None:
        self._server.close()

    def _on_frame(self, channel: Channel, frame: Frame) -> None:
        if frame.kind is Kind.FAREWELL:
            exit_report = ExitReport(**frame.fields)
            self.exit_reports.setdefault(exit_report.rank, exit_report)
            self._server.drop(channel)
        elif frame.kind is Kind.HELLO:
            self._on_hello(channel, int(frame.fields["rank"]), int(frame.fields["size"]))
        elif frame.kind is Kind.PART:
            meeting, rank = self._seats[channel]
            meeting.contribute(rank, frame.payload)
        elif frame.kind is Kind.QUERY:
            meeting, _ = self._seats[channel]
            channel.send_fields(Kind.MISSING, who=name_ranks(meeting.missing()) + self._hint())
        elif frame.kind is Kind.GIVE_UP:
            self._on_timeout(self._seats[channel][0], float(frame.fields["seconds"]))
        else:
            raise ValueError(f"a rank does not send {frame.kind.name}")

    def _on_hello(self, channel: Channel, rank: int, size: int) -> None:
        meeting = self._forming
        if meeting is None:
            # It is early for the next init, and will find that one's hub by trying again.
            self._server.drop(channel)
            return
        if error := self._objection(meeting, rank, size):
            self._fail(meeting, error)
            send_failure(channel, error)
            return
        meeting.admit(rank, channel, within_host=is_within_host(channel.socket))
        self._seats[channel] = meeting, rank
        # A hub in rank 0 opens only now, so that no meeting can fail before its host is seated.
        self._server.accepting = True
        if meeting.full:
            self._form_next()
            meeting.start()

    def _objection(self, meeting: Round, rank: int, size: int) -> CommError | None:
        if size != self._size or not 0 <= rank < size:
            host = "rank 0" if self._once else "the launcher"
            return CommError(
                f"the ranks disagree on WORLD_SIZE: rank {rank} has {size}, and {host} has "
                f"{self._size}. If these are two jobs, give each its own MASTER_PORT."
            )
        if rank in meeting.members:
            return CommError(
                f"two callers of init both claim RANK={rank}. Each process needs its own RANK, "
                "and may be in only one init at a time."
            )
        return self._exit

    def _on_timeout(self, meeting: Round, seconds: float) -> None:
        missing = meeting.missing()
        verb = "go on with" if meeting.full else "reach"
        message = f"{name_ranks(missing)} did not {verb} init within {seconds:g} s{self._hint()}"
        self._fail(meeting, CommTimeoutError(message, missing))

    def _on_close(self, channel: Channel) -> None:
        # After the last allgather this is how every rank leaves. The failure is then queued
        # behind the result, where nobody reads it.
        if seat := self._seats.pop(channel, None):
            meeting, rank = seat
            self._fail(meeting, PeerLostError(f"rank {rank} died or left during init", [rank]))

    def _on_exit(self, rank: int) -> None:
        # Later exits mostly follow from the first, and should not share its blame.
        if self._exit is None:
            self._exit = PeerLostError(f"rank {rank} exited, so init cannot complete", [rank])
        for meeting in {meeting for meeting, _ in self._seats.values()}:
            self._fail(meeting, self._exit)

    def _fail(self, meeting: Round, error: CommError) -> None:
        if meeting is self._forming:
            self._form_next()
        meeting.fail(error)

    def _form_next(self) -> None:
        # This comes before any rank hears the outcome, so its next init cannot land in this one.
        if self._once:
            self._forming = None
            self._server.stop_listening()
        else:
            self._forming = Round(self._size)

    def _hint(self) -> str:
        count = self._server.wrong_secrets
        return f" (connections refused for a wrong secret: {count})" if count else ""
