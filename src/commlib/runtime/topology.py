"""The processors that this process may use, as Linux describes them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

Core = tuple[int, ...]
"""The usable CPU numbers of one physical core: several where it has SMT."""


class Topology(NamedTuple):
    nodes: list[list[Core]]
    """The usable cores of each NUMA node that has any."""
    quota: float | None = None
    """How many CPUs' worth of time the cgroup allows, if it sets a limit."""


def read_topology(cpus: Iterable[int] | None = None, root: Path = Path("/")) -> Topology:
    """Describe `cpus`, by default those of the affinity mask. Missing files mean a flat host."""
    usable = set(os.sched_getaffinity(0) if cpus is None else cpus)
    system = root / "sys/devices/system"
    node_of = {
        cpu: index
        for index, path in enumerate(system.glob("node/node[0-9]*/cpulist"))
        for cpu in _read_cpu_list(path)
    }
    nodes: dict[int, list[Core]] = {}
    while usable:
        cpu = min(usable)
        siblings = _read_cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        core = (siblings & usable) | {cpu}
        usable -= core
        nodes.setdefault(node_of.get(cpu, -1), []).append(tuple(sorted(core)))
    return Topology(list(nodes.values()), min(_quotas(root), default=None))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _read_cpu_list(path: Path) -> set[int]:
    cpus: set[int] = set()
    for span in _read(path).replace(",", " ").split():
        first, _, last = span.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def _quotas(root: Path) -> Iterator[float]:
    for folder in _cpu_cgroups(root):
        version_2 = _read(folder / "cpu.max")
        version_1 = _read(folder / "cpu.cfs_quota_us") + " " + _read(folder / "cpu.cfs_period_us")
        with suppress(ValueError):  # The files are absent, or say "max".
            quota, period = map(int, (version_2 or version_1).split())
            if quota > 0 and period > 0:
                yield quota / period


def _cpu_cgroups(root: Path) -> Iterator[Path]:
    # Ancestors limit us too. They also cover containers, whose own group is mounted as the top.
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder
