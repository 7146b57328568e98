"""Ray's actors as providers of workers.

A rank must run in the actor's own process, where `ray.get` works. So there is no agent. Ray
starts the actors and calls their methods, and the data goes through the `ActorServer`.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import ray

from commlib._util.log import logger
from commlib.ray import placement
from commlib.ray.actor import ActorInfo
from commlib.ray.discovery import NodeDiscovery
from commlib.ray.options import WorkerResources
from commlib.ray.protocol import Handle
from commlib.ray.serialization import deserialize
from commlib.ray.server import ActorServer
from commlib.runtime import events
from commlib.runtime.providers.base import JobContext, Provider, WorkerSpec
from commlib.runtime.providers.cluster import MachineNames, gpu_variables

# Ray would hide the node's other GPUs, and a local rank counts those too.
_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


class _ActorProvider(Provider):
    """Each Ray node is a host."""

    def __init__(self, server: ActorServer) -> None:
        self._server = server

    def open(self, context: JobContext) -> None:
        super().open(context)
        self._token = self._server.put(context.token)

    def stop(self, workers: Sequence[WorkerSpec], number: int | None, grace: float) -> None:
        for worker in workers:
            self.context.report(events.WorkerReleased(worker.id))

    def report_death(self, worker: int, error: BaseException) -> None:
        reason = f"{type(error).__name__}: {error}"
        self.context.report(events.WorkerExited(worker, 0, events.HOST_FAILURE, lost=reason))

    def _set_driver(self, actor: Any, info: ActorInfo) -> None:
        actor.set_driver.remote(self._server.token.seal(info.public_key))

    def _probe(self, host: str, actor: Any) -> None:
        self._when_done(
            actor.probe.remote(self._token),
            lambda info: self.context.report(events.HostReady(host, info)),
            partial(self._report_loss, host),
        )

    def _report_loss(self, host: str, error: BaseException) -> None:
        self.context.report(events.HostLost(host, str(getattr(error, "cause", error))))

    def _when_done(
        self,
        reply: Any,
        on_result: Callable[[Any], object],
        on_error: Callable[[BaseException], None],
    ) -> None:
        """When an ObjectRef is ready, have the server's thread make one of the two calls."""

        def finish(future: Future[Any]) -> None:
            try:
                on_result(future.result())
            except Exception as error:
                on_error(error)

        # Not on Ray's own thread, which a further call of Ray's could wait for.
        reply.future().add_done_callback(lambda done: self._server.call(partial(finish, done)))


class Rank(NamedTuple):
    actor: Any
    info: ActorInfo
    host: str


class FixedProvider(_ActorProvider):
    """Makes ranks of actors that exist already. Their owner, and not the driver, kills them."""

    def __init__(self, server: ActorServer, actors: Mapping[Any, ActorInfo]) -> None:
        super().__init__(server)
        self._hosts: dict[str, list[Rank]] = {}
        names = MachineNames()
        for actor, info in actors.items():
            self._set_driver(actor, info)
            host = names.name(info.hostname, info.node)
            self._hosts.setdefault(host, []).append(Rank(actor, info, host))
        self.ranks = [rank for ranks in self._hosts.values() for rank in ranks]
        self.started = threading.Event()
        """Set when every rank has its variables."""
        self._ready: list[int] = []

    def discover(self) -> dict[str, int]:
        return {host: len(ranks) for host, ranks in self._hosts.items()}

    def connect(self, host: str) -> None:
        self._probe(host, self._hosts[host][0].actor)

    def start(self, worker: WorkerSpec) -> None:
        def on_ready(_: None) -> None:
            self._ready.append(worker.id)
            if len(self._ready) == len(self.ranks):
                self.started.set()

        gpus = gpu_variables(rank.info.gpus for rank in self._hosts[worker.host])
        env = self._server.put({**worker.env, **gpus})
        reply = self.ranks[worker.id].actor.become_rank.remote(worker.id, env)
        self._when_done(reply, on_ready, partial(self.report_death, worker.id))


class _Placed(NamedTuple):
    worker: WorkerSpec
    group: Any
    actor: Any = None


class ElasticProvider(_ActorProvider):
    """Each worker has a placement group of its own, so that it can come and go alone.

    `calls` are what each worker runs.
    """

    def __init__(
        self,
        server: ActorServer,
        resources: WorkerResources,
        nodes: NodeDiscovery,
        calls: list[Handle],
    ) -> None:
        super().__init__(server)
        self._resources, self._nodes, self._calls = resources, nodes, calls
        self._placed: dict[int, _Placed] = {}

    def discover(self) -> dict[str, int]:
        def held(host: str) -> list[int]:
            ours = [each for each in list(self._placed.values()) if each.worker.host == host]
            return [each.worker.slot for each in ours if placement.is_placed(each.group)]

        return self._nodes.slots(held)

    def connect(self, host: str) -> None:
        # An actor and not a task, since it must keep its private key from one call to the next.
        actor = placement.new_actor_on(self._nodes.by_host[host]["NodeID"])
        self._introduce(actor, partial(self._probe, host, actor), partial(self._report_loss, host))

    def start(self, worker: WorkerSpec) -> None:
        node, resources = self._nodes.by_host[worker.host], self._resources
        there = [{"ray.io/node-id": node["NodeID"]}]
        group = ray.util.placement_group([resources.bundle()], bundle_label_selector=there)
        self._placed[worker.id] = _Placed(worker, group)
        options = {"runtime_env": _ALL_GPUS} if resources.gpus else {}
        actor = placement.new_actor(resources, group, 0, **options)
        self._placed[worker.id] = _Placed(worker, group, actor)
        gpus, on_error = int(node["Resources"].get("GPU", 0)), partial(self.report_death, worker.id)

        def run() -> None:
            reply = actor.run_elastic.remote(self._server.put(worker), self._calls, gpus)
            self._when_done(reply, self._report_exit, on_error)

        self._introduce(actor, run, on_error)

    def stop(self, workers: Sequence[WorkerSpec], number: int | None, grace: float) -> None:
        # First, so that the driver does not take the actor's death for a failure.
        super().stop(workers, number, grace)
        for worker in workers:
            self._kill(worker.id)

    def close(self) -> None:
        for worker in list(self._placed):
            self._kill(worker)

    def _introduce(
        self, actor: Any, then: Callable[[], None], on_error: Callable[[BaseException], None]
    ) -> None:
        """Once a new actor has sent its public key, give it the server's token."""

        def on_info(info: ActorInfo) -> None:
            self._set_driver(actor, info)
            then()

        self._when_done(actor.describe.remote(), on_info, on_error)

    def _report_exit(self, exited: Handle) -> None:
        self.context.report(deserialize(*self._server.take(exited)))

    def _kill(self, worker: int) -> None:
        if placed := self._placed.pop(worker, None):
            try:
                if placed.actor is not None:
                    ray.kill(placed.actor)
                ray.util.remove_placement_group(placed.group)
            except Exception as error:
                logger.warning("cannot stop worker %d on %s: %r", worker, placed.worker.host, error)
