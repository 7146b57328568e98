"""Which nodes an elastic job may use, and for how many workers."""

from collections.abc import Callable, Mapping
from typing import Any

from commlib.ray import _compat, placement
from commlib.ray.options import WorkerResources
from commlib.runtime.providers.cluster import MachineNames


class NodeDiscovery:
    """`discovery` narrows the nodes to those that it names, by address or by host name."""

    def __init__(self, resources: WorkerResources, discovery: Any) -> None:
        self.by_host: dict[str, Any] = {}
        """Every node ever seen, by the name that the job knows it under."""
        self._resources = resources
        self._discovery = discovery
        self._names = MachineNames()

    def slots(self, held: Callable[[str], list[int]] = lambda _: []) -> dict[str, int]:
        """Count the room that other jobs leave. `held` gives the slots that we have on a host."""
        wanted = self._discovery and self._discovery.find_available_hosts_and_slots()
        # Read before `held`, so that a worker placed in between counts twice rather than never.
        free = _compat.free_resources_by_node()
        found = {}
        for node in placement.living_nodes():
            host = self._names.name(node["NodeManagerHostname"], node["NodeID"])
            self.by_host[host] = node
            ours = held(host)
            room = len(ours) + self._resources.capacity(free.get(node["NodeID"], {}))
            # Slots are numbered, and the driver would remove a worker whose slot was left out.
            room = min(
                max(room, max(ours, default=-1) + 1), self._resources.capacity(node["Resources"])
            )
            if room := room if wanted is None else min(room, _allowed(wanted, node)):
                found[host] = room
        return found


def _allowed(wanted: Mapping[str, int], node: Any) -> int:
    return int(wanted.get(node["NodeManagerAddress"], wanted.get(node["NodeManagerHostname"], 0)))
