"""What each benchmark does, in terms that hold for every library."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

ROOT = 0

REUSED, REWRITTEN, FRESH = "reused", "rewritten", "fresh"
#: The ways to treat the buffers between calls.
BUFFERS = {
    REUSED: "the same arrays, which nothing but the calls writes or reads",
    REWRITTEN: "the same arrays, with each input written before a call and each result read after",
    FRESH: "new arrays for each call, which are written and read likewise",
}

# As many messages as OSU keeps in flight, unless their buffers would be large.
_WINDOW, _WINDOW_BYTES = 64, 16 << 20

#: For each block of a rank's result: the (rank, block) of the inputs whose sum it must be.
Origins = list[list[tuple[int, int]]]


@dataclass(frozen=True)
class Role:
    """One rank's part in a benchmark. Its input and its result are rows of equal blocks."""

    rank: int
    ranks: int
    #: The rank that it exchanges messages with, if any.
    partner: int | None = None
    #: The number of messages in flight.
    window: int = 1

    @property
    def everyone(self) -> range:
        return range(self.ranks)

    @property
    def is_root(self) -> bool:
        return self.rank == ROOT

    @property
    def is_lower(self) -> bool:
        return self.partner is not None and self.rank < self.partner


@dataclass(frozen=True)
class Benchmark:
    name: str
    summary: str
    #: The number of blocks in a rank's input.
    inputs: Callable[[Role], int] = lambda role: 1
    result: Callable[[Role], Origins] = lambda role: []
    #: Bus bandwidth over algorithm bandwidth for a number of ranks, as nccl-tests has it.
    bus_factor: Callable[[int], float] = lambda ranks: 1.0
    #: Whether the size counts a block for each rank, as in nccl-tests, or only one block.
    is_split: bool = False
    in_place: bool = False
    #: Whether each call makes the values larger.
    grows: bool = False
    is_sized: bool = True
    #: For messages: the pairs among a number of ranks, and the steps of the lower and the higher.
    pairs: Callable[[int], list[tuple[int, int]]] | None = None
    steps: tuple[str, str] = ("", "")
    is_windowed: bool = False
    #: How many messages one pass stands for, for each in the window.
    legs: int = 1
    #: The call without which a library cannot take part, unless it is "send" or `name`.
    needs: str = ""
    #: The number of columns in the grid of which each tensor is one column.
    columns: int = 1
    #: Whether the input is sent as part of an object, which is made once.
    is_pickled: bool = False

    @property
    def needed_call(self) -> str:
        return self.needs or ("send" if self.pairs else self.name)

    @property
    def has_buffers(self) -> bool:
        return self.is_sized and not self.is_pickled

    def window(self, size: int) -> int:
        return max(1, min(_WINDOW, _WINDOW_BYTES // size)) if self.is_windowed else 1

    def blocks(self, ranks: int) -> int:
        return ranks if self.is_split else 1

    def block(self, size: int, itemsize: int, ranks: int) -> int:
        """Return the elements in a block: at least one, unless nothing moves."""
        return max(1, size // itemsize // self.blocks(ranks)) if self.is_sized else 0

    def role(self, rank: int, ranks: int, size: int) -> Role:
        pairs = self.pairs(ranks) if self.pairs else []
        partner = next((sum(ends) - rank for ends in pairs if rank in ends), None)
        return Role(rank, ranks, partner, self.window(size))

    def script(self, role: Role) -> list[str]:
        """Return the steps of one pass, which `timing.py` puts in a library's own calls."""
        if self.pairs is None:
            return [self.name]
        return [] if role.partner is None else self.steps[not role.is_lower].split()


def _sum(role: Role, block: int = 0) -> Origins:
    return [[(rank, block) for rank in role.everyone]]


def _joined(role: Role, block: int = 0) -> Origins:
    return [[(rank, block)] for rank in role.everyone]


def _partners(role: Role) -> Origins:
    return [] if role.partner is None else [[(role.partner, i)] for i in range(role.window)]


def _all_but_own(ranks: int) -> float:
    return (ranks - 1) / ranks


def _ends(ranks: int) -> list[tuple[int, int]]:
    # In a job on several hosts these two are on different ones.
    return [(0, ranks - 1)]


_PING_PONG = ("send recv", "recv send")

HELLO = Benchmark("hello", "start, and name each rank's host", is_sized=False)

POINT_TO_POINT = (
    Benchmark(
        "latency",
        "half a round trip between the first rank and the last",
        result=_partners,
        pairs=_ends,
        steps=_PING_PONG,
        legs=2,
    ),
    Benchmark(
        "multi-latency",
        "half a round trip, in all pairs at once",
        result=_partners,
        pairs=lambda ranks: [(rank, rank + ranks // 2) for rank in range(ranks // 2)],
        steps=_PING_PONG,
        legs=2,
    ),
    Benchmark(
        "bandwidth",
        "a stream of messages from the first rank to the last",
        inputs=lambda role: role.window * role.is_lower,
        result=lambda role: [] if role.is_lower else _partners(role),
        pairs=_ends,
        steps=("send_all recv_receipt", "recv_all send_receipt"),
        is_windowed=True,
    ),
    Benchmark(
        "bidirectional-bandwidth",
        "streams both ways between the first rank and the last",
        inputs=lambda role: role.window,
        result=_partners,
        pairs=_ends,
        steps=("swap_all", "swap_all"),
        is_windowed=True,
        legs=2,
    ),
)

PATTERNS = (
    Benchmark(
        "halo-rows",
        "a sendrecv of a grid's row between the first rank and the last",
        result=_partners,
        pairs=_ends,
        steps=("sendrecv", "sendrecv"),
        needs="sendrecv",
    ),
    Benchmark(
        "halo-columns",
        "a sendrecv of a grid's column between the first rank and the last",
        result=_partners,
        pairs=_ends,
        steps=("sendrecv_column", "sendrecv_column"),
        needs="sendrecv",
        # Each element then has a cache line to itself, as in any wide grid. With a power of two,
        # all would compete for a few sets of the cache.
        columns=17,
    ),
    Benchmark(
        "master-buffers",
        "a result to a master that takes any source and tag, and the next task back",
        result=_partners,
        pairs=_ends,
        steps=("recv_any reply", "send recv_any_tag"),
        needs="recv_any",
    ),
    Benchmark(
        "master-objects",
        "a result to such a master and the next task back, as pickled objects",
        result=_partners,
        pairs=_ends,
        steps=("recv_any_object reply_object", "send_object recv_any_tag_object"),
        needs="recv_any",
        is_pickled=True,
    ),
)

COLLECTIVES = (
    Benchmark(
        "allreduce",
        "a sum in place",
        result=_sum,
        bus_factor=lambda ranks: 2 * _all_but_own(ranks),
        in_place=True,
        grows=True,
    ),
    Benchmark(
        "allgather",
        "every rank's part, to all",
        result=_joined,
        bus_factor=_all_but_own,
        is_split=True,
    ),
    Benchmark(
        "alltoall",
        "a part from each rank to each",
        inputs=lambda role: role.ranks,
        result=lambda role: _joined(role, role.rank),
        bus_factor=_all_but_own,
        is_split=True,
    ),
    Benchmark("barrier", "a wait for all ranks", is_sized=False),
    Benchmark(
        "broadcast", "rank 0's tensor, to all", result=lambda role: [[(ROOT, 0)]], in_place=True
    ),
    Benchmark(
        "gather",
        "every rank's part, to rank 0",
        result=lambda role: _joined(role) if role.is_root else [],
        bus_factor=_all_but_own,
        is_split=True,
    ),
    Benchmark(
        "reduce",
        "a sum in place on rank 0",
        result=lambda role: _sum(role) if role.is_root else [],
        in_place=True,
        grows=True,
    ),
    Benchmark(
        "scatter",
        "a part of rank 0's tensor to each rank",
        inputs=lambda role: role.ranks * role.is_root,
        result=lambda role: [[(ROOT, role.rank)]],
        bus_factor=_all_but_own,
        is_split=True,
    ),
    Benchmark(
        "reducescatter",
        "a part of the sum to each rank",
        inputs=lambda role: role.ranks,
        result=lambda role: _sum(role, role.rank),
        bus_factor=_all_but_own,
        is_split=True,
    ),
)

GROUPS = {
    "p2p": POINT_TO_POINT,
    "collectives": COLLECTIVES,
    "all": (HELLO, *POINT_TO_POINT, *COLLECTIVES),
    "patterns": PATTERNS,
}
BENCHMARKS = {benchmark.name: benchmark for benchmark in (*GROUPS["all"], *PATTERNS)}
