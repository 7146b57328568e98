"""Which CPUs each rank gets, and how many threads it should start."""

from collections.abc import Sequence
from itertools import chain, zip_longest
from typing import NamedTuple, TypeVar

from commlib.runtime.topology import Core, Topology

_T = TypeVar("_T")


class Slot(NamedTuple):
    cpus: frozenset[int]
    threads: int


def place(topology: Topology, n: int) -> list[Slot]:
    """Return a slot for each of `n` ranks."""
    cores = list(chain(*topology.nodes))
    if n > len(cores):
        # Every core gets a rank before any gets a second one on its SMT sibling.
        cpus = [cpu for layer in zip_longest(*cores) for cpu in layer if cpu is not None]
        return [Slot(frozenset({cpus[rank % len(cpus)]}), 1) for rank in range(n)]

    # One thread for each core, as a sibling adds little to dense arithmetic. Threads beyond
    # the quota would only get the whole job throttled.
    limit = len(cores) if topology.quota is None else max(1, int(topology.quota / n))
    shares = _share_cores(topology.nodes, n)
    return [Slot(frozenset(chain(*share)), min(len(share), limit)) for share in shares]


def _share_cores(nodes: list[list[Core]], n: int) -> list[Sequence[Core]]:
    if n < len(nodes):
        return [list(chain(*group)) for group in _split(nodes, n)]
    # No rank straddles two nodes: each further rank goes where it gets the most cores.
    counts = [1] * len(nodes)
    for _ in range(n - len(nodes)):
        roomiest = max(range(len(nodes)), key=lambda i: len(nodes[i]) / (counts[i] + 1))
        counts[roomiest] += 1
    return list(chain(*map(_split, nodes, counts)))


def _split(items: Sequence[_T], count: int) -> list[Sequence[_T]]:
    return [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]
