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
from commlib.ray.actor import Task, do_assignment
from commlib.ray.offers import Offers
from commlib.ray.options import Needs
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
        needs: Needs,
        offers: Offers,
        env: Mapping[str, str],
        maker: Task | None,
        room_timeout: float,
    ) -> None:
        self._limits, self._needs, self._offers, self._maker = limits, needs, offers, maker
        self._env = shared_variables(env) | dict(env)
        deadline = Deadline(room_timeout)
        while sum(offers.slots().values()) < limits.n:
            if deadline.expired:
                shape = placement.Shape(limits.n, None)
                raise CommTimeoutError(placement.shortage(shape, needs, room_timeout))
            deadline.pause(at_least=0.05)

    def call(self, task: Task, poll: Callable[[], None]) -> list[Any]:
        # Through Ray's store, where a node's workers share it, and ObjectRefs inside stay valid.
        tasks = [ray.put(each) for each in (self._maker, task) if each is not None]
        pool = _Pool(self._needs, self._offers, tasks)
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

    def __init__(self, needs: Needs, offers: Offers, tasks: list[Any]) -> None:
        self._needs, self._offers, self._tasks = needs, offers, tasks
        self._placed: dict[int, _Placed] = {}

    def discover(self) -> dict[str, int]:
        def held(host: str) -> list[int]:
            ours = [each for each in list(self._placed.values()) if each.worker.host == host]
            return [each.worker.slot for each in ours if placement.is_placed(each.group)]

        return self._offers.slots(held)

    def start(
        self, worker: Worker, call: bytes, done: Callable[[bytes | BaseException], None]
    ) -> None:
        def finish(future: Future[bytes]) -> None:
            done(future.exception() or future.result())

        node = self._offers.nodes[worker.host]
        there = [{"ray.io/node-id": node["NodeID"]}]
        group = ray.util.placement_group([self._needs.bundle()], bundle_label_selector=there)
        self._placed[worker.id] = _Placed(worker, group, None)
        options = {"runtime_env": _ALL_GPUS} if self._needs.gpus else {}
        actor = placement.new_actor(self._needs, group, 0, **options)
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
