"""The driver's table of a job's workers, and of the slots that hosts offer."""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from commlib.runtime.events import WorkerExited
from commlib.runtime.failures import WorkerFailure
from commlib.runtime.providers.base import WorkerSpec


class State(enum.Enum):
    PENDING = enum.auto()
    """Its host is not ready yet."""
    STARTED = enum.auto()
    """Only an elastic worker tells the driver about `init`, and reaches the next four states."""
    WAITING = enum.auto()
    """In `init`, for the next generation."""
    JOINING = enum.auto()
    """In a generation's rendezvous."""
    RUNNING = enum.auto()
    LEAVING = enum.auto()
    """Out of the job, with some time to exit by itself."""
    EXITED = enum.auto()
    STOPPING = enum.auto()
    """It keeps its slot until the last of its processes has ended."""


_INACTIVE = (State.LEAVING, State.EXITED, State.STOPPING)


@dataclass(eq=False)
class Worker:
    spec: WorkerSpec
    machine: str
    local_rank: int
    since: float
    """When it reached its state, by the driver's clock."""
    is_elastic: bool
    rank: int | None
    is_server: bool = False
    state: State = State.PENDING
    pid: int = 0
    exit: WorkerExited | None = None
    failure: WorkerFailure | None = None
    excused: bool = False
    """Whether its exit will say nothing new: it was told to leave, or has already failed."""
    is_member: bool = False
    """Whether it holds an elastic job's state, or did until a failure that is not yet survived."""
    generation: int = 0
    """The latest in which it got as far as a communicator."""
    pinged_at: float = math.inf
    """When it was sent a ping that it has not answered."""
    answered_at: float = -math.inf
    kill_at: float = math.inf

    @property
    def id(self) -> int:
        return self.spec.id

    @property
    def host(self) -> str:
        return self.spec.host

    @property
    def active(self) -> bool:
        return self.state not in _INACTIVE

    @property
    def was_started(self) -> bool:
        """Whether the provider was asked to start it, which is when it gets its variables."""
        return bool(self.spec.env)

    @property
    def last_rank(self) -> int:
        """Its rank, or its id if it has never had one."""
        return self.id if self.rank is None else self.rank

    @property
    def name(self) -> str:
        if not self.is_elastic:
            return f"rank {self.rank}"
        return f"worker {self.id}" + ("" if self.rank is None else f" (rank {self.rank})")

    @property
    def full_name(self) -> str:
        return f"{self.name} on {self.machine}" + (f" (pid {self.pid})" if self.pid else "")

    def enter(self, state: State, now: float) -> None:
        self.state, self.since, self.pinged_at = state, now, math.inf


class WorkerTable:
    def __init__(self) -> None:
        self.slots: Mapping[str, int] = {}
        self.workers: dict[int, Worker] = {}
        """By id, until each is released."""

    def __iter__(self) -> Iterator[Worker]:
        return iter(list(self.workers.values()))

    def in_state(self, *states: State) -> list[Worker]:
        return [worker for worker in self if worker.state in states]

    def active(self) -> list[Worker]:
        """Parameter servers are left out, since a job does not wait for them."""
        return [worker for worker in self if worker.active and not worker.is_server]

    def members(self) -> list[Worker]:
        """Return them in rank order, which is the order in which they joined."""
        return sorted((w for w in self.active() if w.is_member), key=lambda w: w.last_rank)

    def newcomers(self, *states: State) -> list[Worker]:
        return [worker for worker in self.in_state(*states) if not worker.is_member]

    def has_slot(self, worker: Worker) -> bool:
        return worker.is_server or worker.spec.slot < self.slots.get(worker.host, 0)

    def wanted(self, worker: Worker) -> bool:
        return self.has_slot(worker) or (worker.is_member and self.lacks_successor())

    def lacks_successor(self) -> bool:
        """Tell whether no slot on offer has a worker that could take the job over.

        Its members then stay: a script that prints only "error" has named a host, and no other.
        """
        able = self.in_state(State.WAITING, State.JOINING, State.RUNNING)
        return not any(map(self.has_slot, able))

    def free_slots(self) -> Iterator[tuple[str, int]]:
        taken = {(worker.host, worker.spec.slot) for worker in self if not worker.is_server}
        for host, slots in self.slots.items():
            yield from ((host, slot) for slot in range(slots) if (host, slot) not in taken)
