"""A worker of `servers.compare`. Rank 0 prints the slowest rank's seconds in each round."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from commlib.training import basics, collectives


def main(size: int, rounds: int) -> None:
    basics.init()
    ring = basics.global_process_set.negotiator().comm
    pattern = np.arange(size // 4, dtype=np.float32) % 1021
    expected = pattern * sum(range(1, ring.size + 1))
    ways: dict[str, Callable[[Any], object]] = {
        "ring": lambda x: ring.allreduce(x, out=x),
        "servers": lambda x: collectives.allreduce([x], outs=[x], op=basics.Sum).wait(),
    }
    seconds: dict[str, list[float]] = {way: [] for way in ways}
    # They alternate, so that both see the same load. The first round opens the connections.
    for _ in range(rounds + 1):
        for way, allreduce in ways.items():
            x = pattern * (ring.rank + 1)
            ring.barrier()
            start = time.perf_counter()
            allreduce(x)
            elapsed = np.array(time.perf_counter() - start)
            seconds[way].append(ring.allreduce(elapsed, "max").item())
            if not np.array_equal(x, expected):
                sys.exit(f"the sum through the {way} is wrong on rank {ring.rank}")
    if ring.rank == 0:
        print(json.dumps({way: times[1:] for way, times in seconds.items()}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
