"""Finding the jobs of this host, and asking one what its ranks are doing."""

import json
import os
import re
import selectors
import socket
import struct
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal, TypedDict

from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.status.background import without_background
from commlib.status.record import CommRecord

# core/control/status_server.cpp has these two as well.
_MAGIC = b"commlib?"
_VERSION = 1

# A frozen rank accepts the connection, but never replies. After this long the next is asked too.
_SECONDS_TO_WAIT_FOR_ONE = 0.1


class Member(TypedDict):
    host: str
    pid: int
    fate: Literal["lost", "left"] | None


class Answer:
    """What one rank of this host has found out so far."""

    def __init__(self) -> None:
        self.members: list[Member] = []
        self.reports: dict[int, list[CommRecord]] = {}
        self.is_excluded = False
        """The job has excluded that rank, so it can report only on itself."""

    @property
    def is_complete(self) -> bool:
        return bool(self.members) and all(
            member["fate"] or number in self.reports for number, member in enumerate(self.members)
        )


def local_jobs() -> dict[str, list[int]]:
    """Return this user's jobs that have ranks on this host, and those ranks."""
    sockets = Path("/proc/net/unix").read_bytes().decode(errors="replace")
    jobs = defaultdict(set)
    name = rf" @commlib-status-{os.geteuid()}-([0-9a-f]{{12}})-([0-9]{{1,9}})$"
    for job, rank in re.findall(name, sockets, re.MULTILINE):
        jobs[job].add(int(rank))
    return {job: sorted(ranks) for job, ranks in sorted(jobs.items())}


def ask(job: str, ranks: list[int], depth: int, timeout: float) -> Answer | None:
    """Ask through one of `ranks`, for at most `timeout`. None means that the job has ended.

    The answer has no members if all of `ranks` are frozen.
    """
    deadline = Deadline(timeout)
    untried = ranks[::-1]
    connections: list[_Connection] = []
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        ask_next_at = 0.0
        while not deadline.expired:
            now = time.monotonic()
            useful = [
                v.answer for v in connections if v.answer.members and not v.answer.is_excluded
            ]
            if any(answer.is_complete for answer in useful) or not (untried or selector.get_map()):
                break
            if not untried and all(
                key.data.answer.is_excluded for key in selector.get_map().values()
            ):
                break
            # A rank that has ended or is excluded will send no more reports.
            working = [key.data.answer for key in selector.get_map().values()]
            needs_more = untried and not any(answer in useful for answer in working)
            if needs_more and (now >= ask_next_at or not working):
                if connection := _Connection.open(job, untried.pop(), depth):
                    connections.append(stack.enter_context(closing(connection)))
                    selector.register(connection.socket, selectors.EVENT_READ, connection)
                    ask_next_at = now + min(_SECONDS_TO_WAIT_FOR_ONE, timeout / 2 / len(ranks))
                continue
            for key, _ in selector.select(
                ask_next_at - now if needs_more else deadline.poll_interval()
            ):
                if not key.data.read():
                    selector.unregister(key.fileobj)
        answers = [
            connection.answer
            for connection in connections
            if connection.answer.members or not connection.ended
        ]
    return max(answers, key=_usefulness, default=None)


def _usefulness(answer: Answer) -> tuple[bool, bool, int]:
    return bool(answer.members), not answer.is_excluded, len(answer.reports)


class _Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.answer = Answer()
        self.ended = False
        self._unread = b""

    @classmethod
    def open(cls, job: str, rank: int, depth: int) -> "_Connection | None":
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            sock.connect(f"\0commlib-status-{os.geteuid()}-{job}-{rank}")
            peer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            # Any user can take such a name.
            if struct.unpack("iII", peer)[1] == os.geteuid():
                sock.sendall(struct.pack("8sII", _MAGIC, _VERSION, depth))
                return cls(sock)
        except (ConnectionError, BlockingIOError):
            pass
        sock.close()
        return None

    def read(self) -> bool:
        """Take in what has come, and return whether more may."""
        try:
            data = self.socket.recv(1 << 20)
        except ConnectionError:
            data = b""
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._take(line)
        self.ended = not data
        return bool(data)

    def close(self) -> None:
        self.socket.close()

    def _take(self, line: bytes) -> None:
        answer = self.answer
        try:
            fields = json.loads(line)
            if answer.members:
                answer.reports[fields["member"]] = without_background(fields["communicators"])
                return
            if fields["version"] != _VERSION:
                raise CommError("it runs another version of commlib: ask with that one")
            answer.members = fields["members"]
            answer.is_excluded = answer.members[fields["member"]]["fate"] == "lost"
        except (ValueError, LookupError, TypeError) as error:
            raise CommError(f"its answer is malformed: {error!r}") from None
