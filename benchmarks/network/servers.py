"""A sum through parameter servers on spare hosts, beside the workers' own ring."""

import json
import statistics
import sys

from benchmarks.network import ranks, servers_rank
from tools.cluster import Cluster


def compare(
    workers: int, spare: int, beside: bool, megabits: float, size: int, rounds: int
) -> None:
    """With `beside`, the workers' hosts have a server too. A wrong result raises."""
    with Cluster(workers + spare, megabits=megabits) as cluster:
        own, others = cluster.hosts[:workers], cluster.hosts[workers:]
        program = [sys.executable, servers_rank.__file__, str(size), str(rounds)]
        command = ranks.launcher(own, servers=[*others, *own] if beside else others)
        seconds = json.loads(ranks.output_of([*command, *program], 900))
    ring, served = (statistics.median(seconds[way]) for way in ("ring", "servers"))
    ratios = [a / b for a, b in zip(seconds["ring"], seconds["servers"], strict=True)]
    where = f"{spare} spare hosts" + " and their own" * beside
    print(f"\n{workers} workers, with servers on {where}: {size / 1e6:g} MB at {megabits:g} Mbit/s")
    print(
        f"The ring takes {ring:.3f} s and the servers {served:.3f} s: {ring / served:.2f}x as fast."
    )
    print(f"The {rounds} rounds gave {min(ratios):.2f}x to {max(ratios):.2f}x.")
