"""Measures which thresholds suit a job's hosts. Every rank runs `search`."""

import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from commlib.bench.plan import Plan
from commlib.communicator import Communicator
from commlib.communicator.start import connect
from commlib.errors import CommError
from commlib.rendezvous import join
from commlib.settings import Settings

GAIN = 1.05
"""What a value must gain over the default, twice. Less than that may be noise."""

NEVER = 1 << 40
"""A least size that no tensor reaches."""

_K, _M = 1 << 10, 1 << 20


class Threshold(NamedTuple):
    name: str
    #: Whether it matters with this transport and number of hosts.
    applies: Callable[[str, int], bool]
    values: Sequence[int]
    #: The collectives whose time it decides, at these sizes for a number of ranks.
    calls: Sequence[str]
    sizes: Callable[[int], Sequence[int]]


class BestValue(NamedTuple):
    name: str
    #: The best value, and how many times as fast as the default it was.
    value: int
    gain: float

    @property
    def is_kept(self) -> bool:
        return self.gain >= GAIN


class TuningResults(NamedTuple):
    ranks: int
    hosts: int
    transport: str
    #: Whether this is rank 0's.
    is_first: bool
    findings: list[BestValue]

    @property
    def thresholds(self) -> dict[str, int]:
        return {each.name: each.value for each in self.findings if each.is_kept}


def _in_memory(transport: str, hosts: int) -> bool:
    return transport == "shm"


def _between(fewest: int) -> Callable[[str, int], bool]:
    return lambda transport, hosts: transport != "shm" and hosts >= fewest


def _fourfold(first: int, count: int) -> list[int]:
    return [first << 2 * step for step in range(count)]


_SUMS, _LARGE = ["allreduce"], _fourfold(256 * _K, 4)
_RIDES, _TOTALS, _CELLS = _fourfold(256, 4), _fourfold(2 * _K, 4), _fourfold(4 * _K, 5)
_THRESHOLDS = [
    Threshold("shm_ride", _in_memory, _RIDES, _SUMS, lambda _: _RIDES),
    Threshold("shm_step", _in_memory, _fourfold(64 * _K, 3), _SUMS, lambda _: _LARGE),
    Threshold(
        "shm_piece", _in_memory, _fourfold(16 * _K, 4), ["broadcast", "alltoall"], lambda _: _LARGE
    ),
    Threshold(
        "shm_direct", _in_memory, [32 * _K, _M, NEVER], ["broadcast", "alltoall"], lambda _: _LARGE
    ),
    # These two are compared with a rank's part. Each size lies just under one of the values.
    Threshold("ride_total", _between(1), _TOTALS, _SUMS, lambda n: [x // n for x in _TOTALS]),
    Threshold("ring_cell", _between(4), _CELLS, _SUMS, lambda n: [x * n // 2 for x in _CELLS]),
    Threshold(
        "ring_piece", _between(2), _fourfold(96 * _K, 3), _SUMS, lambda n: [n * _M // 4, 2 * n * _M]
    ),
    Threshold(
        "chain_broadcast", _between(3), [256 * _K, 16 * _M], ["broadcast"], lambda _: [_M, 8 * _M]
    ),
]


def search(plan: Plan, check: Callable[[], None] = lambda: None) -> TuningResults:
    """Try each threshold in turn, with those that were kept. Rank 0 calls `check` first."""
    settings = Settings.load(transport=plan.transport, timeout=plan.timeout)
    with connect(join(settings), settings, {}) as comm:
        hosts = int(comm.allreduce(int(comm.local_rank == 0)))
        outcome = TuningResults(comm.size, hosts, comm.transport, comm.rank == 0, [])
        if outcome.is_first:
            check()
    for threshold in _THRESHOLDS:
        if threshold.applies(outcome.transport, hosts):
            if outcome.is_first:
                print(f"timing {threshold.name}", file=sys.stderr, flush=True)
            kept = outcome.thresholds
            gain, value = max(_gains(plan, settings, kept, threshold, threshold.values))
            if gain >= GAIN:  # Of several, one may have won by chance.
                gain = min(gain, max(_gains(plan, settings, kept, threshold, [value]))[0])
            outcome.findings.append(BestValue(threshold.name, value, gain))
    return outcome


def _gains(
    plan: Plan,
    settings: Settings,
    kept: Mapping[str, int],
    threshold: Threshold,
    values: Sequence[int],
) -> Iterator[tuple[float, int]]:
    """Yield each value after its gain, which is the same on all ranks."""
    with ExitStack() as stack:
        choices = [kept, *({**kept, threshold.name: value} for value in values)]
        comms = [stack.enter_context(connect(join(settings), settings, each)) for each in choices]
        # By case, round and choice. The choices take turns, and so meet the same load.
        cases = itertools.product(threshold.calls, threshold.sizes(comms[0].size))
        seconds = np.array([_rounds(plan, comms, *case) for case in cases])
    ratios = np.median(seconds[:, :, :1] / seconds[:, :, 1:], axis=1)
    return zip(map(statistics.geometric_mean, ratios.T), values, strict=True)


def _rounds(plan: Plan, comms: Sequence[Communicator], call: str, size: int) -> list[list[float]]:
    ranks = comms[0].size
    x = np.zeros((ranks, max(1, size // 4 // ranks)), np.float32)
    y = np.zeros_like(x) if call == "alltoall" else x
    arguments = {} if call == "broadcast" else {"out": y}
    ones = np.arange(1, ranks + 1)[:, None]
    expected = {"allreduce": ones.sum(), "broadcast": 1, "alltoall": ones}[call]

    def run(comm: Communicator) -> object:
        return getattr(comm, call)(x, **arguments)

    def turn(comm: Communicator, calls: int) -> float:
        comm.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            run(comm)
        return float(comm.allreduce(time.perf_counter() - start, "max")) / calls

    for comm in comms:
        x[:] = comm.rank + 1
        run(comm)
        if np.any(y != expected):
            raise CommError(f"{call} of {size} bytes gave a wrong result on rank {comm.rank}")
    x[:] = 0
    calls = math.ceil(plan.seconds / turn(comms[0], 1))
    return [[turn(comm, calls) for comm in comms] for _ in range(plan.rounds)]
