"""Workers that come and go with the cluster's nodes."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from commlib._util.deadline import Deadline
from commlib.errors import CommTimeoutError
from commlib.ray import placement
from commlib.ray.actor import Call
from commlib.ray.discovery import NodeDiscovery
from commlib.ray.options import RaySettings, WorkerResources
from commlib.ray.provider import ElasticProvider
from commlib.ray.ray_logger import CallbackDispatcher
from commlib.ray.server import ActorServer
from commlib.runtime.driver import run_job
from commlib.runtime.function import results
from commlib.runtime.job import Job
from commlib.runtime.scaling import Scaling

_SECONDS_BETWEEN_DELIVERIES = 0.1


class ElasticWorkers:
    """Each call is a job of its own. Making this only waits until the cluster has room for one."""

    alive = True

    def __init__(
        self,
        scaling: Scaling,
        resources: WorkerResources,
        settings: RaySettings,
        env: Mapping[str, str],
        discovery: Any,
        constructor: Call | None,
    ) -> None:
        self._job = Job(n=scaling.n, env=env, start_timeout=settings.timeout_s, scaling=scaling)
        self._resources, self._constructor = resources, constructor
        self._nodes = NodeDiscovery(resources, discovery)
        deadline = Deadline(settings.placement_timeout)
        while sum(self._nodes.slots().values()) < scaling.n:
            if deadline.expired:
                layout = placement.WorkerLayout(scaling.n, None)
                shortage = placement.describe_shortage(layout, resources, deadline.timeout)
                raise CommTimeoutError(shortage)
            deadline.pause(at_least=0.05)

    def call(self, call: Call, dispatcher: CallbackDispatcher) -> list[Any]:
        with closing(ActorServer(self._job)) as server:
            calls = [server.put(each) for each in (self._constructor, call) if each is not None]
            provider = ElasticProvider(server, self._resources, self._nodes, calls)
            with _in_background(partial(dispatcher.deliver, server.logs)):
                return results(run_job(self._job, provider))

    def close(self) -> None:
        """No worker outlives its call."""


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
