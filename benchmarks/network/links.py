"""Allreduce on slow links, beside Gloo and beside what plain TCP carries on them."""

import statistics
import sys
from collections.abc import Sequence

from benchmarks.network import plain_tcp, ranks
from commlib.bench import report
from commlib.bench.candidates import Candidate, Setting
from commlib.bench.harness import Harness
from commlib.bench.peers import KEEP_FREED_MEMORY, python_in
from commlib.bench.plan import Plan
from commlib.bench.processes import library_version
from commlib.bench.results import Results
from commlib.bench.rounds import run_rounds
from commlib.bench.sizes import format_size
from commlib.bench.worker.benchmarks import BENCHMARKS
from commlib.bench.worker.protocol import WorkerSpec
from tools.cluster import Cluster, Host


def compare(
    hosts: int, ranks_on_each: int, megabits: float, sizes: Sequence[int], rounds: int, gloo: str
) -> bool:
    """Print the figures, and return whether every result was right."""
    plan = Plan(ranks=hosts * ranks_on_each, sizes=tuple(sizes), rounds=rounds, timeout=120)
    with Cluster(hosts, megabits=megabits) as cluster:
        launcher = ranks.launcher(ranks.consecutive(cluster.hosts, ranks_on_each))
        env = {**KEEP_FREED_MEMORY, "GLOO_SOCKET_IFNAME": cluster.hosts[0].interface}
        candidates = [
            _candidate("commlib", "commlib", sys.executable, Setting("default", launcher)),
            _candidate("Gloo", "torch:gloo", python_in(gloo), Setting("default", launcher, env)),
        ]
        with Harness(plan, candidates) as harness:
            results = run_rounds(harness, BENCHMARKS["allreduce"])
        carried = _plain_tcp(cluster.hosts, max(sizes))
    print(f"\n{hosts} hosts of {ranks_on_each} on {megabits:g} Mbit/s links")
    report.print_tables([results])
    print(f"Plain TCP carries {carried / 1e6:.2f} MB/s each way.")
    _print_link_use(results, hosts, carried)
    return results.passed


def _candidate(name: str, library: str, python: str, setting: Setting) -> Candidate:
    version = library_version(python, WorkerSpec(library))
    return Candidate(name, library, python, version, [setting], is_peer=name != "commlib")


def _plain_tcp(hosts: Sequence[Host], size: int) -> float:
    program = [sys.executable, plain_tcp.__file__, str(size), *(host.address for host in hosts)]
    output = ranks.output_of([*ranks.launcher(hosts), *program], 600)
    return statistics.mean(map(float, output.split()))


def _print_link_use(results: Results, hosts: int, carried: float) -> None:
    size = max(results.plan.sizes)
    for candidate in results.candidates:
        if best := results.best(candidate, size):
            bandwidth = 2 * (hosts - 1) / hosts * size / best.seconds
            print(
                f"At {format_size(size)}, {candidate.name} has a bus bandwidth between hosts of "
                f"{bandwidth / 1e6:.2f} MB/s: {bandwidth / carried:.1%} of that."
            )
