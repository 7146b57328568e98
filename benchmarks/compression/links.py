"""One allreduce, compressed and not, on slow links. Run as a module, this is a rank."""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

import commlib
from benchmarks.network import ranks
from commlib.training.compression import Lossy
from tools.cluster import Cluster

_HOSTS, _BYTES, _ROUNDS = 4, 38_000_000, 5


def measure(megabits: float) -> None:
    print(f"Averaging {_BYTES / 1e6:g} MB on {_HOSTS} hosts at {megabits:g} Mbit/s", flush=True)
    with Cluster(_HOSTS, megabits=megabits) as cluster:
        command = [*ranks.launcher(cluster.hosts), sys.executable, "-m", __name__]
        subprocess.run(command, check=True, timeout=1800)


def _seconds(comm: commlib.Communicator, call: Callable[[], object]) -> float:
    """The median over the rounds of the slowest rank's time, after one round to warm up."""
    times = np.empty(1 + _ROUNDS)
    for index in range(times.size):
        comm.barrier()
        start = time.perf_counter()
        call()
        times[index] = time.perf_counter() - start
    return float(statistics.median(comm.allreduce(times, "max")[1:]))


def _rank(comm: commlib.Communicator) -> None:
    x = np.random.default_rng(comm.rank).standard_normal(_BYTES // 4, np.float32)
    out = np.empty_like(x)
    calls = {"uncompressed": functools.partial(comm.allreduce, x, "mean", out=out)}
    for label, compressor in {
        "onebit()": Lossy.onebit(),
        "topk(0.01)": Lossy.topk(0.01),
        "randomk(0.1)": Lossy.randomk(0.1),
        "dithering(7)": Lossy.dithering(7),
        "minmax()": Lossy.minmax(),
    }.items():
        calls[label] = functools.partial(compressor.allreduce, comm, x, out=out)
    seconds = {label: _seconds(comm, call) for label, call in calls.items()}
    if comm.rank == 0:
        for label, taken in seconds.items():
            print(f"{label:14}{taken * 1e3:7.0f} ms {seconds['uncompressed'] / taken:5.1f}x")


if __name__ == "__main__":
    with commlib.init() as world:
        _rank(world)
