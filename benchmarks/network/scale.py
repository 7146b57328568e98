"""How start-up, sockets and memory grow with the job."""

import json
import statistics
import sys
import tempfile
from collections.abc import Sequence

from benchmarks.network import ranks, scale_rank
from commlib.bench.report import Table
from tools.cluster import Cluster


def measure(host_counts: Sequence[int], ranks_on_each: int) -> None:
    table = Table("ranks", "hosts", "init, s", "sockets", "most", "MiB", "most")
    with Cluster(max(host_counts)) as cluster:
        for count in host_counts:
            hosts = ranks.consecutive(cluster.hosts[:count], ranks_on_each)
            with tempfile.TemporaryDirectory() as folder:
                program = [sys.executable, scale_rank.__file__, folder]
                output = ranks.output_of([*ranks.launcher(hosts), *program], 900)
            if left := [pid for host in cluster.hosts for pid in host.processes()]:
                raise RuntimeError(f"the job left the processes {left} behind")
            table.add_row(*_row([json.loads(line) for line in output.splitlines()], count))
    print("\nA rank's sockets and added memory after sums of 8 B to 8 MiB: the mean, and the most")
    table.show()


def _row(costs: list[dict[str, float]], hosts: int) -> list[str]:
    seconds = max(cost["joined"] for cost in costs) - max(cost["start"] for cost in costs)
    sockets = [cost["sockets"] for cost in costs]
    memory = [cost["memory"] / 2**20 for cost in costs]
    figures = [statistics.mean(sockets), max(sockets), statistics.mean(memory), max(memory)]
    return [str(len(costs)), str(hosts), f"{seconds:.2f}", *(f"{x:.1f}" for x in figures)]
