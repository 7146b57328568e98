"""A fixed set of workers, which keep their ranks and their state from call to call."""

import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from commlib._util.deadline import Deadline
from commlib.errors import CommError, CommTimeoutError
from commlib.ray import placement
from commlib.ray.actor import ActorInfo, Call, Reply
from commlib.ray.options import RaySettings, WorkerResources
from commlib.ray.promises import Promise, Promises
from commlib.ray.protocol import Handle
from commlib.ray.provider import FixedProvider
from commlib.ray.ray_logger import CallbackDispatcher
from commlib.ray.serialization import Serialized, deserialize
from commlib.ray.server import ActorServer
from commlib.runtime import records
from commlib.runtime.calls import Raised
from commlib.runtime.driver import run_job
from commlib.runtime.failures import WorkerFailure, root_cause_first
from commlib.runtime.function import rank_error, results
from commlib.runtime.job import Job

SECONDS_TO_REPORT = 5.0
"""After a failure: how long the other workers have to return or raise."""
_POLL_INTERVAL = 0.1


class FixedWorkers:
    """Starts the workers. With `share_group` they use the caller's placement group, if any.

    One job lasts for as long as they do. Its driver runs on a thread, gives out the variables and
    serves the rendezvous.
    """

    def __init__(
        self,
        layout: placement.WorkerLayout,
        resources: WorkerResources,
        settings: RaySettings,
        env: Mapping[str, str],
        share_group: bool,
    ) -> None:
        job = Job(n=layout.size, env=env, start_timeout=settings.timeout_s)
        self._actors: list[Any] = []
        self._own_group: Any = None
        self._driver: threading.Thread | None = None
        self._promises: Promises | None = None
        self._fulfilling = ThreadPoolExecutor(1, "commlib-results")
        self._cancel = threading.Event()
        weakref.finalize(self, self._cancel.set)  # Or the thread would keep the actors alive.
        shared = ray.util.get_current_placement_group() if share_group else None
        try:
            if shared is None:
                self._own_group = group = layout.new_group(resources)
                placement.wait_until_placed(group, layout, resources, settings.placement_timeout)
            for index in range(layout.size):
                where = (shared, -1) if shared else (self._own_group, layout.bundle_of(index))
                self._actors.append(placement.new_actor(resources, *where))
            self._start_job(job, self._wait_for_actors(settings.timeout_s))
        except BaseException as error:
            self.kill()
            if shared and isinstance(error, CommTimeoutError):
                error.add_note(
                    f"They were to share the caller's placement group, {shared.bundle_specs}. "
                    "With use_current_placement_group=False they get their own."
                )
            raise

    @property
    def alive(self) -> bool:
        return bool(self._actors)

    def call(
        self, call: Call, dispatcher: CallbackDispatcher | None = None, *, first_only: bool = False
    ) -> list[Any]:
        """Return the results in rank order. Unless every worker answers, all are killed."""
        with self._server.offering(call) as sent:
            return self._call(sent, self._actors[:1] if first_only else self._actors, dispatcher)

    def submit(self, call: Call) -> list[Any]:
        """Return an ObjectRef for each rank's result."""
        self._promises = promises = self._promises or Promises()
        sent, running, refs = self._server.put(call), set(range(len(self._actors))), []

        def finish(rank: int, promise: Promise, reply: Future[Any]) -> None:
            running.remove(rank)
            if not running:
                self._server.take(sent)
            if ray.is_initialized():
                try:
                    self._settle(promise, rank, reply)
                except Exception as error:  # Or `ray.get` would wait for ever.
                    promise.reject(error, 0)

        def on_done(rank: int, promise: Promise, reply: Future[Any]) -> None:
            # Not on Ray's own thread, which a further call of Ray's could wait for.
            self._fulfilling.submit(finish, rank, promise, reply)

        for rank, actor in enumerate(self._actors):
            ref, promise = promises.new()
            refs.append(ref)
            reply = actor.attempt.remote(sent).future()
            reply.add_done_callback(partial(on_done, rank, promise))
        return refs

    def close(self) -> None:
        try:
            if self._actors and ray.is_initialized():
                _ready([actor.shut_down.remote() for actor in self._actors], SECONDS_TO_REPORT)
        finally:
            self.kill()

    def kill(self) -> None:
        actors, group, self._actors, self._own_group = self._actors, self._own_group, [], None
        self._promises = None
        # After `ray.shutdown()` they are gone, and any call would start a new Ray.
        try:
            if ray.is_initialized():
                for actor in actors:
                    ray.kill(actor)
                if group is not None:
                    ray.util.remove_placement_group(group)
        finally:
            self._cancel.set()
        if self._driver is not None:
            self._driver.join(SECONDS_TO_REPORT)  # so that its ports are free

    def _call(
        self, sent: Handle, actors: list[Any], dispatcher: CallbackDispatcher | None
    ) -> list[Any]:
        values: dict[int, Any] = {}
        failures: list[WorkerFailure] = []
        deadline: Deadline | None = None
        try:
            waiting = {actor.attempt.remote(sent): rank for rank, actor in enumerate(actors)}
            while waiting and not (deadline and deadline.expired):
                ray.wait(list(waiting), timeout=_POLL_INTERVAL)
                for reply in _ready(list(waiting), 0):
                    rank = waiting.pop(reply)
                    outcome = self._outcome(rank, partial(ray.get, reply))
                    if isinstance(outcome := self._load(rank, outcome), WorkerFailure):
                        failures.append(outcome)
                        deadline = deadline or Deadline(SECONDS_TO_REPORT)
                    else:
                        values[rank] = outcome.value
                if dispatcher is not None:
                    dispatcher.deliver(self._server.logs)
            if not failures:
                return [values[rank] for rank in range(len(actors))]
            error = self._error(failures, set(waiting.values()), len(actors))
        except BaseException:
            self.kill()
            raise
        if waiting or any(failure.host_lost for failure in failures):
            self.kill()
            error.add_note("The workers were stopped. The executor can be started again.")
        raise error

    def _settle(self, promise: Promise, rank: int, reply: Future[Any]) -> None:
        if not isinstance(outcome := self._outcome(rank, reply.result), WorkerFailure):
            promise.resolve(outcome)
        elif isinstance(death := reply.exception(), RayActorError):
            promise.reject(death, 0)
        else:
            # `ray.get` raises the first error that it meets, which should be the root cause.
            promise.reject(rank_error(outcome), SECONDS_TO_REPORT if outcome.lost else 0)

    def _wait_for_actors(self, seconds: float) -> dict[Any, ActorInfo]:
        replies = [actor.describe.remote() for actor in self._actors]
        infos: dict[Any, ActorInfo] = {}
        deadline = Deadline(seconds)
        while len(infos) < len(replies):
            if deadline.expired:
                started = f"only {len(infos)} of {len(replies)} workers started"
                raise CommTimeoutError(f"{started} within {seconds:g} s")
            for reply in _ready(replies, deadline.poll_interval()):
                try:
                    infos[reply] = ray.get(reply)
                except RayError as error:
                    index = replies.index(reply)
                    raise CommError(f"worker {index} did not start: {error}") from None
        return {actor: infos[reply] for actor, reply in zip(self._actors, replies, strict=True)}

    def _start_job(self, job: Job, infos: Mapping[Any, ActorInfo]) -> None:
        self._server = server = ActorServer(job)
        self._provider = provider = FixedProvider(server, infos)
        self._actors = [rank.actor for rank in provider.ranks]
        cancel, ended = self._cancel, Future[Any]()

        def drive() -> None:
            with closing(server):
                try:
                    ended.set_result(results(run_job(job, provider, cancel)))
                except BaseException as error:
                    ended.set_exception(error)
                cancel.wait()  # A worker's death ends the job, but the others may still answer.

        self._driver = threading.Thread(target=drive, name="commlib-driver", daemon=True)
        self._driver.start()
        # The driver's own start timeout ends with the probes, and a frozen actor could hang after.
        deadline = Deadline(2 * job.start_timeout)
        while not provider.started.wait(_POLL_INTERVAL):
            if ended.done():
                ended.result()
            if deadline.expired:
                raise CommTimeoutError(f"the workers did not start within {job.start_timeout:g} s")

    def _name(self, rank: int) -> str:
        _, info, host = self._provider.ranks[rank]
        return f"rank {rank} on {host} (pid {info.pid})"

    def _outcome(self, rank: int, get_reply: Callable[[], Reply]) -> Serialized | WorkerFailure:
        """Return the worker's `Returned`, or else why there is none."""
        name = self._name(rank)
        try:
            handle, has_returned = get_reply()
        except RayError as error:  # The function's own errors are caught in the worker.
            self._provider.report_death(rank, error)  # so that no `init` waits for it
            fate = "lost its connection" if isinstance(error, RayTaskError) else "died"
            return WorkerFailure(rank, rank, 1, f"{name} {fate}\n\n{error}", host_lost=True)
        if has_returned:
            return self._server.take(handle)
        if isinstance(outcome := deserialize(*self._server.take(handle)), Raised):
            return WorkerFailure.raised(rank, name, outcome)
        problem = f"{name} could not load the call, or send its result\n\n{outcome.traceback}"
        return WorkerFailure(rank, rank, 1, problem)

    def _load(self, rank: int, outcome: Serialized | WorkerFailure) -> Any:
        try:
            return outcome if isinstance(outcome, WorkerFailure) else deserialize(*outcome)
        except Exception as error:
            problem = f"the driver cannot load the result of {self._name(rank)}: {error!r}"
            return WorkerFailure(rank, rank, 1, problem)

    def _error(self, failures: list[WorkerFailure], running: set[int], called: int) -> CommError:
        first = root_cause_first(failures, {rank: self._name(rank) for rank in running})[0]
        error, found = rank_error(first), {}
        idle = set(range(called)) - running
        asked = {self._actors[rank].flight_record.remote(): rank for rank in idle}
        for reply in _ready(list(asked), SECONDS_TO_REPORT):
            with suppress(RayError):
                found[asked[reply]] = deserialize(*self._server.take(ray.get(reply)))
        for line in records.explain(found, failures):
            error.add_note(line)
        return error


def _ready(replies: list[Any], seconds: float) -> list[Any]:
    """Wait until all are ready, for at most `seconds`, and return those that are."""
    return list(ray.wait(replies, num_returns=len(replies), timeout=seconds)[0])
