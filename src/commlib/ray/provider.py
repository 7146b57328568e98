"""Ray's actors as providers of workers.

A rank must run in the actor's own process, where `ray.get` works. So there is no agent, and Ray
carries the output, the calls and the results.
"""

import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from commlib._util.log import logger
from commlib.ray import placement
from commlib.ray.actor import ActorInfo
from commlib.ray.discovery import NodeDiscovery
from commlib.ray.options import WorkerResources
from commlib.runtime import addresses, events
from commlib.runtime.providers.base import Provider, WorkerSpec
from commlib.runtime.providers.cluster import MachineNames, gpu_variables

# Ray would hide the node's other GPUs, and a local rank counts those too.
_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}

_probe_task = ray.remote(num_cpus=0, max_retries=0)(addresses.probe)


class _ActorProvider(Provider):
    """Each Ray node is a host."""

    @abstractmethod
    def _probe(self, host: str) -> Any:
        """Begin `addresses.probe` on a node, and return its ObjectRef."""

    def connect(self, host: str) -> None:
        report = self.context.report
        _when_done(
            self._probe(host),
            lambda info: report(events.HostReady(host, info)),
            lambda error: report(events.HostLost(host, str(getattr(error, "cause", error)))),
        )

    def stop(self, workers: Sequence[WorkerSpec], number: int | None, grace: float) -> None:
        for worker in workers:
            self.context.report(events.WorkerReleased(worker.id))

    def report_death(self, worker: int, error: BaseException) -> None:
        reason = f"{type(error).__name__}: {error}"
        self.context.report(events.WorkerExited(worker, 0, events.HOST_FAILURE, lost=reason))


class Rank(NamedTuple):
    actor: Any
    info: ActorInfo
    host: str


class FixedProvider(_ActorProvider):
    """Makes ranks of actors that exist already. Their owner, and not the driver, kills them."""

    def __init__(self, actors: Mapping[Any, ActorInfo]) -> None:
        self._hosts: dict[str, list[Rank]] = {}
        names = MachineNames()
        for actor, info in actors.items():
            host = names.name(info.hostname, info.node)
            self._hosts.setdefault(host, []).append(Rank(actor, info, host))
        self.ranks = [rank for ranks in self._hosts.values() for rank in ranks]
        self.started = threading.Event()
        """Set when every rank has its variables."""
        self._ready: list[int] = []

    def discover(self) -> dict[str, int]:
        return {host: len(ranks) for host, ranks in self._hosts.items()}

    def start(self, worker: WorkerSpec) -> None:
        def on_ready(_: None) -> None:
            self._ready.append(worker.id)
            if len(self._ready) == len(self.ranks):
                self.started.set()

        gpus = gpu_variables(rank.info.gpus for rank in self._hosts[worker.host])
        reply = self.ranks[worker.id].actor.set_variables.remote({**worker.env, **gpus})
        _when_done(reply, on_ready, lambda error: self.report_death(worker.id, error))

    def watch(self, rank: int) -> None:
        """Tell the driver if the actor dies in its current call, so that no `init` waits for it."""
        reply = self.ranks[rank].actor.describe.remote()
        _when_done(reply, lambda _: None, lambda error: self.report_death(rank, error))

    def _probe(self, host: str) -> Any:
        return self._hosts[host][0].actor.probe.remote(self.context.token)


class _Placed(NamedTuple):
    worker: WorkerSpec
    group: Any
    actor: Any = None


class ElasticProvider(_ActorProvider):
    """Each worker has a placement group of its own, so that it can come and go alone.

    `calls` are the ObjectRefs of what each worker runs.
    """

    def __init__(self, resources: WorkerResources, nodes: NodeDiscovery, calls: list[Any]) -> None:
        self._resources, self._nodes, self._calls = resources, nodes, calls
        self._placed: dict[int, _Placed] = {}

    def discover(self) -> dict[str, int]:
        def held(host: str) -> list[int]:
            ours = [each for each in list(self._placed.values()) if each.worker.host == host]
            return [each.worker.slot for each in ours if placement.is_placed(each.group)]

        return self._nodes.slots(held)

    def start(self, worker: WorkerSpec) -> None:
        node, resources = self._nodes.by_host[worker.host], self._resources
        there = [{"ray.io/node-id": node["NodeID"]}]
        group = ray.util.placement_group([resources.bundle()], bundle_label_selector=there)
        self._placed[worker.id] = _Placed(worker, group)
        options = {"runtime_env": _ALL_GPUS} if resources.gpus else {}
        actor = placement.new_actor(resources, group, 0, **options)
        self._placed[worker.id] = _Placed(worker, group, actor)
        gpus = int(node["Resources"].get("GPU", 0))
        reply = actor.run_elastic.remote(worker, self.context.job.call, self._calls, gpus)
        _when_done(reply, self.context.report, lambda error: self.report_death(worker.id, error))

    def stop(self, workers: Sequence[WorkerSpec], number: int | None, grace: float) -> None:
        # First, so that the driver does not take the actor's death for a failure.
        super().stop(workers, number, grace)
        for worker in workers:
            self._kill(worker.id)

    def close(self) -> None:
        for worker in list(self._placed):
            self._kill(worker)

    def _probe(self, host: str) -> Any:
        there = NodeAffinitySchedulingStrategy(self._nodes.by_host[host]["NodeID"], soft=False)
        return _probe_task.options(scheduling_strategy=there).remote(self.context.token)

    def _kill(self, worker: int) -> None:
        if placed := self._placed.pop(worker, None):
            try:
                if placed.actor is not None:
                    ray.kill(placed.actor)
                ray.util.remove_placement_group(placed.group)
            except Exception as error:
                logger.warning("cannot stop worker %d on %s: %r", worker, placed.worker.host, error)


def _when_done(
    reply: Any, on_result: Callable[[Any], None], on_error: Callable[[BaseException], None]
) -> None:
    """Have one of Ray's threads make one of the two calls when an ObjectRef is ready."""

    def finish(future: Future[Any]) -> None:
        if (error := future.exception()) is not None:
            on_error(error)
        else:
            on_result(future.result())

    reply.future().add_done_callback(finish)
