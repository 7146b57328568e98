"""Workers that come and go with the cluster's nodes, under the launcher's elastic driver."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray

from commlib._util.deadline import Deadline
from commlib.errors import CommTimeoutError
from commlib.ray import placement
from commlib.ray.actor import Call, do_assignment
from commlib.ray.discovery import NodeDiscovery
from commlib.ray.options import WorkerResources
from commlib.runtime.elastic import Limits, Worker, run_on
from commlib.runtime.venue import shared_variables

# Ray would hide the node's other GPUs, and a local rank counts those too.
_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
_SECONDS_BETWEEN_DELIVERIES = 0.1


class ElasticWorkers:
    """Each call is a job of its own. Making this only waits until the cluster has room for one."""

    alive = True

    def __init__(
        self,
        limits: Limits,
        resources: WorkerResources,
        nodes: NodeDiscovery,
        env: Mapping[str, str],
        constructor: Call | None,
        placement_timeout: float,
    ) -> None:
        self._limits, self._resources, self._nodes, self._constructor = (
            limits,
            resources,
            nodes,
            constructor,
        )
        self._env = shared_variables(env) | dict(env)
        deadline = Deadline(placement_timeout)
        while sum(nodes.slots().values()) < limits.n:
            if deadline.expired:
                layout = placement.WorkerLayout(limits.n, None)
                raise CommTimeoutError(
                    placement.describe_shortage(layout, resources, placement_timeout)
                )
            deadline.pause(at_least=0.05)

    def call(self, task: Call, poll: Callable[[], None]) -> list[Any]:
        # Through Ray's store, where a node's workers share it, and ObjectRefs inside stay valid.
        tasks = [ray.put(each) for each in (self._constructor, task) if each is not None]
        pool = _Pool(self._resources, self._nodes, tasks)
        with _in_background(poll):
            return run_on(pool, do_assignment, self._limits, env=self._env)

    def close(self) -> None:
        """No worker outlives its call."""


class _Placed(NamedTuple):
    worker: Worker
    group: Any
    actor: Any


class _Pool:
    """Each worker has a placement group of its own, so that it can come and go alone."""

    def __init__(self, resources: WorkerResources, nodes: NodeDiscovery, tasks: list[Any]) -> None:
        self._resources, self._nodes, self._tasks = resources, nodes, tasks
        self._placed: dict[int, _Placed] = {}

    def discover(self) -> dict[str, int]:
        def held(host: str) -> list[int]:
            ours = [each for each in list(self._placed.values()) if each.worker.host == host]
            return [each.worker.slot for each in ours if placement.is_placed(each.group)]

        return self._nodes.slots(held)

    def start(
        self, worker: Worker, call: bytes, done: Callable[[bytes | BaseException], None]
    ) -> None:
        def finish(future: Future[bytes]) -> None:
            done(future.exception() or future.result())

        node = self._nodes.nodes[worker.host]
        there = [{"ray.io/node-id": node["NodeID"]}]
        group = ray.util.placement_group([self._resources.bundle()], bundle_label_selector=there)
        self._placed[worker.id] = _Placed(worker, group, None)
        options = {"runtime_env": _ALL_GPUS} if self._resources.gpus else {}
        actor = placement.new_actor(self._resources, group, 0, **options)
        self._placed[worker.id] = _Placed(worker, group, actor)
        gpus = int(node["Resources"].get("GPU", 0))
        actor.serve.remote(worker, call, self._tasks, gpus).future().add_done_callback(finish)

    def stop(self, worker: Worker) -> None:
        if placed := self._placed.pop(worker.id, None):
            if placed.actor is not None:
                ray.kill(placed.actor)
            ray.util.remove_placement_group(placed.group)


@contextmanager
def _in_background(poll: Callable[[], None]) -> Iterator[None]:
    """Call `poll` now and then, and once more at the end."""
    over = threading.Event()

    def keep_polling() -> None:
        while not over.wait(_SECONDS_BETWEEN_DELIVERIES):
            poll()
        poll()

    thread = threading.Thread(target=keep_polling, name="commlib-callbacks", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
