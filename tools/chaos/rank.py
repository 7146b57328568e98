"""One rank of a run: `python -m tools.chaos.rank SEED FOLDER`."""

import itertools
import json
import os
import socket
import sys
import time
from pathlib import Path
from types import FrameType

import commlib
from tools.chaos import work
from tools.chaos.plan import Plan

EVENT_SOCKET = "event_socket"
"""A socket in the run's folder, which no cut link keeps a rank from."""
INJECTED = "injected"
"""A file there, once the fault has happened."""


class Rank:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        self._rank = int(os.environ["RANK"])
        self._must_trigger = self._rank == plan.victim
        self._points = itertools.count()

    def run(self) -> None:
        """Work until an error, report it, and raise it."""
        joined = False
        try:
            with self._join() as comm:
                joined = True
                for number in itertools.count():
                    if self._plan.in_init or number == self._plan.trigger:
                        self._trigger()
                    work.step(comm, self._plan.seed, number)
        except Exception as error:
            ranks = getattr(error, "ranks", [])
            kind = type(error).__name__
            self._report("end", joined=joined, kind=kind, ranks=ranks, message=str(error)[:1000])
            raise

    def _join(self) -> commlib.Communicator:
        if self._must_trigger and self._plan.in_init:
            sys.setprofile(self._count_points)
        try:
            return commlib.init()
        finally:
            sys.setprofile(None)

    def _count_points(self, frame: FrameType, event: str, _: object) -> None:
        is_point = event in ("call", "return") and frame.f_code.co_name in ("init", "allgather")
        if is_point and next(self._points) == self._plan.trigger:
            self._trigger()

    def _trigger(self) -> None:
        if self._must_trigger:
            self._must_trigger = False
            self._report("trigger", pid=os.getpid())
            while self._plan.delay is None and not (self._folder / INJECTED).exists():
                time.sleep(0.001)

    def _report(self, event: str, **fields: object) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            message = json.dumps({"event": event, "rank": self._rank, **fields})
            sender.sendto(message.encode(), str(self._folder / EVENT_SOCKET))


if __name__ == "__main__":
    Rank(Plan.of(int(sys.argv[1])), Path(sys.argv[2])).run()
