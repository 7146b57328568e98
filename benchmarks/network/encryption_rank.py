"""One of the two ranks of the encryption benchmark.

Rank 0 prints JSON: for each size and round, the seconds of a call in clear and of an encrypted one.
"""

import json
import os
import time

import numpy as np

import commlib

SIZES = (8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 32 << 20)
_ROUNDS = 31


def _time_calls(comm: commlib.Communicator, size: int) -> float:
    x = np.full(size // 4, comm.rank + 1, np.float32)
    if not (comm.allreduce(x, out=x) == 3).all():
        raise AssertionError(f"a wrong sum of {size} bytes")
    x.fill(0)
    calls = max(2, min(1000, (16 << 20) // size))
    comm.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        comm.allreduce(x, out=x)
    return (time.perf_counter() - start) / calls


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[int(os.environ["RANK"]) % len(cores)]})
    with commlib.init(encryption="off") as clear, commlib.init(encryption="auto") as encrypted:
        found = [
            [[_time_calls(comm, size) for comm in (clear, encrypted)] for _ in range(_ROUNDS)]
            for size in SIZES
        ]
        if clear.rank == 0:
            print(json.dumps(found))


if __name__ == "__main__":
    main()
