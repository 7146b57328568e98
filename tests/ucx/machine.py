"""A machine with RDMA cards and NUMA nodes, as a rank sees it through verbs.c and a false sysfs."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path

_STATES = {"forbidden": 0, "down": 1, "init": 2, "active": 4}
# As libibverbs codes the transport and the link layer.
_LINKS = {"InfiniBand": "0,1", "Ethernet": "0,2", "iWARP": "1,2"}
# As it codes the width and the speed of a lane: 1 x 25, 4 x 25, 2 x 100, 4 x 100 and 4 x 200.
_RATES = {25: (1, 32), 100: (2, 32), 200: (16, 128), 400: (2, 128), 800: (2, 256)}


@dataclass(frozen=True)
class Card:
    name: str
    numa_node: int = -1
    state: str = "active"
    link: str = "InfiniBand"
    gbps: int = 200
    subnet: int = 0
    """The last byte of the subnet prefix."""
    sm_lid: int = 1
    has_speed_ex: bool = True
    """Older kernels do not report it."""

    def __str__(self) -> str:
        width, speed = _RATES[self.gbps]
        fields = [self.name, _STATES[self.state], _LINKS[self.link], width, min(speed, 128)]
        return ",".join(map(str, [*fields, speed * self.has_speed_ex, self.subnet, self.sm_lid]))


class Machine:
    def __init__(self, verbs: Path, sysfs: Path) -> None:
        self._verbs, self._sysfs = verbs, sysfs

    def set_nodes(self, nodes: dict[int, tuple[str, list[int]]]) -> None:
        """Give each NUMA node its cores, and its distances to all nodes."""
        self._write("devices/system/node/online", ",".join(map(str, nodes)))
        for node, (cores, distances) in nodes.items():
            self._write(f"devices/system/node/node{node}/cpulist", cores)
            self._write(f"devices/system/node/node{node}/distance", " ".join(map(str, distances)))

    def install(self, job, cards: list[Card], ranks=None, **variables: str) -> None:
        """Show `cards` to ranks that have not yet loaded the plugin."""
        for card in cards:
            self._write(f"class/infiniband/{card.name}/device/numa_node", str(card.numa_node))
        variables |= {"STAND_IN_PORTS": " ".join(map(str, cards)), "SYSFS_PATH": str(self._sysfs)}
        # UCX itself must not take the cards for real.
        variables["UCX_MODULES"] = "^ib,rdmacm,cma"
        verbs = self._verbs

        def load(rank):
            os.environ.update(variables)
            ctypes.CDLL(verbs, ctypes.RTLD_GLOBAL)

        job.start(load, ranks, connect=False)
        job.results(ranks)

    def _write(self, name: str, text: str) -> None:
        path = self._sysfs / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
