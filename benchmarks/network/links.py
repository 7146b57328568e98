"""Allreduce on slow links, encrypted and not, beside Gloo and what plain TCP carries on them."""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.network import plain_tcp, ranks
from commlib.bench import progress
from commlib.bench.candidates import Candidate, Setting
from commlib.bench.harness import Harness
from commlib.bench.mpi_settings import KEEP_FREED_MEMORY
from commlib.bench.peers import python_in
from commlib.bench.plan import Plan
from commlib.bench.sizes import format_size
from commlib.bench.workers import library_version
from commlib.bench.workloads.collectives.results import CollectiveResults
from commlib.bench.workloads.collectives.workload import Collectives
from tools.cluster import Cluster, Host


def compare(
    hosts: int, ranks_on_each: int, megabits: float, sizes: Sequence[int], rounds: int, gloo: str
) -> bool:
    """Print the figures, and return whether every result was right."""
    plan = Plan(ranks=hosts * ranks_on_each, rounds=rounds, timeout=120)
    workload = Collectives(("allreduce",), tuple(sizes), first_calls=1)  # The link sets the time.
    with Cluster(hosts, megabits=megabits) as cluster:
        launcher = ranks.launcher(ranks.consecutive(cluster.hosts, ranks_on_each))
        env = {**KEEP_FREED_MEMORY, "GLOO_SOCKET_IFNAME": cluster.hosts[0].interface}
        encrypted, clear = (
            Setting("default", launcher, {"COMMLIB_ENCRYPTION": mode}) for mode in ("auto", "off")
        )
        candidates = [
            _candidate("commlib", "commlib", sys.executable, encrypted),
            _candidate("commlib in clear", "commlib", sys.executable, clear),
            _candidate("Gloo", "torch:gloo", python_in(gloo), Setting("default", launcher, env)),
        ]
        with Harness(plan, candidates) as harness:
            [results] = workload.measure(harness, progress.hidden)
        carried = _plain_tcp(cluster.hosts, max(sizes))
    print(f"\n{hosts} hosts of {ranks_on_each} on {megabits:g} Mbit/s links")
    workload.report([results]).show()
    print(f"Plain TCP carries {carried / 1e6:.2f} MB/s each way.")
    _print_link_use(results, hosts, carried)
    return results.passed


def _candidate(name: str, library: str, python: str, setting: Setting) -> Candidate:
    found = Candidate(
        name, library, settings=[setting], python=python, is_peer=library != "commlib"
    )
    return replace(found, version=library_version(Plan(), found))


def _plain_tcp(hosts: Sequence[Host], size: int) -> float:
    program = [sys.executable, plain_tcp.__file__, str(size), *(host.address for host in hosts)]
    output = ranks.output_of([*ranks.launcher(hosts), *program], 600)
    return statistics.mean(map(float, output.split()))


def _print_link_use(results: CollectiveResults, hosts: int, carried: float) -> None:
    size = max(results.sizes)
    for candidate in results.candidates:
        if best := results.best(candidate.name, size):
            bandwidth = 2 * (hosts - 1) / hosts * size / best.seconds
            print(
                f"At {format_size(size)}, {candidate.name} has a bus bandwidth between hosts of "
                f"{bandwidth / 1e6:.2f} MB/s: {bandwidth / carried:.1%} of that."
            )
