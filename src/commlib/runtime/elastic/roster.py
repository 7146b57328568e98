"""Who is in an elastic job, and which slots are free."""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple


class Worker(NamedTuple):
    id: int
    """Never used again in the job."""
    host: str
    slot: int
    """Its local rank, which no other living worker of the host has."""
    env: dict[str, str]

    def __repr__(self) -> str:
        return f"Worker({self.id}, {self.host!r}, {self.slot})"  # `env` holds the secret.


class Stage(enum.Enum):
    STARTING = enum.auto()
    WAITING = enum.auto()
    """In `init`, for a seat."""
    SEATED = enum.auto()
    """In a generation's meeting."""
    RUNNING = enum.auto()
    LEAVING = enum.auto()
    """Out of the job, with a moment to exit by itself."""
    GONE = enum.auto()
    """It keeps its slot until the last of its processes has ended."""


@dataclass(eq=False)
class Entry:
    worker: Worker
    since: float
    """When it reached its stage."""
    stage: Stage = Stage.STARTING
    member: bool = False
    """Whether it holds the job's state, or did until a loss that is not yet made good."""
    rank: int | None = None
    generation: int = 0
    """The latest in which it got as far as a communicator."""
    pinged_at: float = math.inf
    """When it was asked for a sign of life that it has not given."""
    answered_at: float = -math.inf
    kill_at: float = math.inf
    excused: bool = False
    """Whether it was told to go, so that its end says nothing about the job or its host."""

    @property
    def active(self) -> bool:
        return self.stage not in (Stage.LEAVING, Stage.GONE)

    @property
    def name(self) -> str:
        return f"worker {self.worker.id}" + ("" if self.rank is None else f" (rank {self.rank})")

    def enter(self, stage: Stage, now: float) -> None:
        self.stage, self.since, self.pinged_at = stage, now, math.inf


class WorkerTable:
    def __init__(self) -> None:
        self.hosts: Mapping[str, int] = {}
        self.entries: dict[int, Entry] = {}
        self._ids = count()

    def next_id(self) -> int:
        return next(self._ids)

    def at(self, *stages: Stage) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.stage in stages]

    def active(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.active]

    def members(self) -> list[Entry]:
        """Return them in rank order, which is the order in which they joined."""
        return sorted((e for e in self.active() if e.member), key=lambda entry: entry.rank or 0)

    def newcomers(self, *stages: Stage) -> list[Entry]:
        return [entry for entry in self.at(*stages) if not entry.member]

    def on_offer(self, entry: Entry) -> bool:
        return entry.worker.slot < self.hosts.get(entry.worker.host, 0)

    def wanted(self, entry: Entry) -> bool:
        return self.on_offer(entry) or (entry.member and self.stranded())

    def stranded(self) -> bool:
        """Tell whether no slot on offer has a worker that could take the job over.

        Its members then stay: a script that prints only "error" has named a host, and no other.
        """
        able = (Stage.WAITING, Stage.SEATED, Stage.RUNNING)
        return not any(e.stage in able and self.on_offer(e) for e in self.entries.values())

    def free_slots(self) -> Iterator[tuple[str, int]]:
        taken = {(entry.worker.host, entry.worker.slot) for entry in self.entries.values()}
        for host, slots in self.hosts.items():
            yield from ((host, slot) for slot in range(slots) if (host, slot) not in taken)
