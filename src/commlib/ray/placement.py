"""Reserving room for workers, and saying why there is none."""

from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from commlib._util.deadline import Deadline
from commlib._util.text import counted
from commlib.errors import CommTimeoutError
from commlib.ray.actor import CommlibWorker
from commlib.ray.options import Needs

_Actor = ray.remote(CommlibWorker)


class Shape(NamedTuple):
    """The workers of a fixed job."""

    size: int
    per_host: int | None
    """None packs them on as few nodes as possible."""

    def new_group(self, needs: Needs) -> Any:
        each = self.per_host or 1
        bundles = [needs.bundle(each) for _ in range(self.size // each)]
        return ray.util.placement_group(bundles, "STRICT_SPREAD" if self.per_host else "PACK")

    def bundle_of(self, worker: int) -> int:
        return worker // (self.per_host or 1)


def await_room(group: Any, shape: Shape, needs: Needs, seconds: float) -> None:
    """An autoscaler may yet add nodes, so even a hopeless request gets all of its time."""
    ready, deadline = group.ready(), Deadline(seconds)
    while not ray.wait([ready], timeout=deadline.poll_interval())[0]:
        if deadline.expired:
            # `ready` is a task, which may be slow to start in a group that does exist.
            if is_placed(group):
                return
            raise CommTimeoutError(shortage(shape, needs, seconds))


def is_placed(group: Any) -> bool:
    return bool(ray.util.placement_group_table(group).get("state") == "CREATED")


def new_actor(needs: Needs, group: Any, bundle: int, **options: Any) -> Any:
    """A `bundle` of -1 is any that has room."""
    where = PlacementGroupSchedulingStrategy(group, bundle)
    own = {"num_cpus": needs.cpus, "num_gpus": needs.gpus, "scheduling_strategy": where}
    return _Actor.options(**own, **options).remote()


def living_nodes() -> list[Any]:
    return [node for node in ray.nodes() if node["Alive"]]


def shortage(shape: Shape, needs: Needs, seconds: float) -> str:
    room = [needs.fit(node["Resources"]) for node in living_nodes()]
    asked = f"{counted(shape.size, 'worker')} of {needs.describe(needs.bundle())}"
    fit = f"room for {sum(room)}"
    if shape.per_host:
        asked += f", {shape.per_host} on each of {counted(shape.size // shape.per_host, 'node')},"
        fit = f"room for {shape.per_host} on {sum(each >= shape.per_host for each in room)} of them"
    return (
        f"Ray found no room for {asked} within {seconds:g} s. The cluster has "
        f"{needs.describe(ray.cluster_resources())} on {counted(len(room), 'node')}, which is "
        f"{fit}, and {needs.describe(ray.available_resources())} free. Ask for less, add nodes, "
        "or give an autoscaler longer with placement_group_timeout_s."
    )
