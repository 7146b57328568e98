"""One rank of `commlib bench tune`: times collectives under several sets of thresholds."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from commlib.communicator import Communicator
from commlib.communicator.start import connect
from commlib.errors import CommError
from commlib.rendezvous import join
from commlib.settings import Settings

from .protocol import ProgramSpec


class Rank:
    def __init__(self, spec: ProgramSpec) -> None:
        self._settings = Settings.load(**spec.options)

    def hello(self) -> dict[str, Any]:
        with self._connect({}) as comm:
            names = ("rank", "size", "local_rank", "transport")
            return {name: getattr(comm, name) for name in names}

    def measure(
        self, choices: list[dict[str, int]], cases: list[Any], rounds: int, seconds: float
    ) -> list[list[list[float]]]:
        """Return the seconds of a call by case, round and choice. They are the same on all ranks.

        A case is a collective and a size, and a choice a set of thresholds.
        """
        with ExitStack() as stack:
            comms = [stack.enter_context(self._connect(each)) for each in choices]
            return [_time_case(comms, call, size, rounds, seconds) for call, size in cases]

    def close(self) -> None:
        pass

    def _connect(self, thresholds: dict[str, int]) -> Communicator:
        return connect(join(self._settings), self._settings, thresholds)


def _time_case(
    comms: Sequence[Communicator], call: str, size: int, rounds: int, seconds: float
) -> list[list[float]]:
    ranks = comms[0].size
    x = np.zeros((ranks, max(1, size // 4 // ranks)), np.float32)
    y = np.zeros_like(x) if call == "alltoall" else x
    arguments = {} if call == "broadcast" else {"out": y}
    ones = np.arange(1, ranks + 1)[:, None]
    expected = {"allreduce": ones.sum(), "broadcast": 1, "alltoall": ones}[call]

    def run(comm: Communicator) -> object:
        return getattr(comm, call)(x, **arguments)

    def measure(comm: Communicator, calls: int) -> float:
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
    calls = math.ceil(seconds / measure(comms[0], 1))
    # The choices alternate, so that all see the same changes of load.
    return [[measure(comm, calls) for comm in comms] for _ in range(rounds)]
