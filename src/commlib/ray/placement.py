"""Reserving room for workers, and saying why there is none."""

from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from commlib._util.deadline import Deadline
from commlib._util.text import counted
from commlib.errors import CommTimeoutError
from commlib.ray.actor import CommlibWorker
from commlib.ray.options import WorkerResources

_Actor = ray.remote(CommlibWorker)


class WorkerLayout(NamedTuple):
    """The workers of a fixed job."""

    size: int
    per_host: int | None
    """None packs them on as few nodes as possible."""

    def new_group(self, resources: WorkerResources) -> Any:
        each = self.per_host or 1
        bundles = [resources.bundle(each) for _ in range(self.size // each)]
        return ray.util.placement_group(bundles, "STRICT_SPREAD" if self.per_host else "PACK")

    def bundle_of(self, worker: int) -> int:
        return worker // (self.per_host or 1)


def wait_until_placed(
    group: Any, layout: WorkerLayout, resources: WorkerResources, seconds: float
) -> None:
    """An autoscaler may yet add nodes, so even a hopeless request gets all of its time."""
    ready, deadline = group.ready(), Deadline(seconds)
    while not ray.wait([ready], timeout=deadline.poll_interval())[0]:
        if deadline.expired:
            # `ready` is a task, which may be slow to start in a group that does exist.
            if is_placed(group):
                return
            raise CommTimeoutError(describe_shortage(layout, resources, seconds))


def is_placed(group: Any) -> bool:
    return bool(ray.util.placement_group_table(group).get("state") == "CREATED")


def new_actor(resources: WorkerResources, group: Any, bundle: int, **options: Any) -> Any:
    """A `bundle` of -1 is any that has room."""
    where = PlacementGroupSchedulingStrategy(group, bundle)
    own = {"num_cpus": resources.cpus, "num_gpus": resources.gpus, "scheduling_strategy": where}
    return _Actor.options(**own, **options).remote()


def new_actor_on(node: str) -> Any:
    """It takes no room, and Ray ends it once its handle is dropped and its calls are done."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    return _Actor.options(num_cpus=0, scheduling_strategy=there).remote()


def living_nodes() -> list[Any]:
    return [node for node in ray.nodes() if node["Alive"]]


def describe_shortage(layout: WorkerLayout, resources: WorkerResources, seconds: float) -> str:
    room = [resources.capacity(node["Resources"]) for node in living_nodes()]
    asked = f"{counted(layout.size, 'worker')} of {resources.describe(resources.bundle())}"
    fit = f"room for {sum(room)}"
    if layout.per_host:
        asked += (
            f", {layout.per_host} on each of {counted(layout.size // layout.per_host, 'node')},"
        )
        fit = (
            f"room for {layout.per_host} on {sum(each >= layout.per_host for each in room)} of them"
        )
    return (
        f"Ray found no room for {asked} within {seconds:g} s. The cluster has "
        f"{resources.describe(ray.cluster_resources())} on {counted(len(room), 'node')}, which is "
        f"{fit}, and {resources.describe(ray.available_resources())} free. Ask for less, add "
        "nodes, or give an autoscaler longer with placement_group_timeout_s."
    )
