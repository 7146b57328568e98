"""A fixed set of workers, which keep their ranks and their state from call to call."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from commlib.errors import CommError, CommTimeoutError
from commlib.ray import placement
from commlib.ray.actor import Call
from commlib.ray.options import RaySettings, WorkerResources
from commlib.runtime.setbacks import SECONDS_TO_REPORT, Inquiry, Setback
from commlib.runtime.venue import Venue
from commlib.runtime.worker import Raised, Returned

_NAP = 0.1


class FixedWorkers:
    """Started when made. With `borrow`, they go in the caller's own placement group, if any."""

    def __init__(
        self,
        layout: placement.WorkerLayout,
        resources: WorkerResources,
        settings: RaySettings,
        env: Mapping[str, str],
        borrow: bool,
    ) -> None:
        self._actors: list[Any] = []
        self._own_group: Any = None
        self._held = ExitStack()
        self._held.callback(self._release)
        borrowed = ray.util.get_current_placement_group() if borrow else None
        try:
            if borrowed is None:
                self._own_group = layout.new_group(resources)
                placement.wait_until_placed(
                    self._own_group, layout, resources, settings.placement_timeout
                )
            self._venue = Venue(layout.size, env=env, start_timeout=settings.timeout_s)
            self._held.callback(self._venue.close)
            for index in range(layout.size):
                where = (borrowed, -1) if borrowed else (self._own_group, layout.bundle_of(index))
                self._actors.append(placement.new_actor(resources, *where))
            self._seat()
        except BaseException as error:
            self.kill()
            if borrowed and isinstance(error, CommTimeoutError):
                error.add_note(
                    f"They were to share the caller's placement group, {borrowed.bundle_specs}. "
                    "With use_current_placement_group=False they get their own."
                )
            raise

    @property
    def alive(self) -> bool:
        return bool(self._actors)

    def call(self, task: Call, poll: Callable[[], None], *, first_only: bool = False) -> list[Any]:
        """Return the results in rank order. Unless every worker answers, all are killed."""
        sent = ray.put(task)
        actors = self._actors[:1] if first_only else self._actors
        inquiry = Inquiry({rank: self._venue.workers[rank] for rank in range(len(actors))})
        outcomes: dict[int, Returned | Setback] = {}
        try:
            waiting = {actor.attempt.remote(sent): rank for rank, actor in enumerate(actors)}
            while not inquiry.over:
                ray.wait(list(waiting), timeout=_NAP)
                for reply in ray.wait(list(waiting), num_returns=len(waiting), timeout=0)[0]:
                    rank = waiting.pop(reply)
                    outcomes[rank] = outcome = _outcome(reply)
                    inquiry.hear(rank, outcome if isinstance(outcome, Setback) else None)
                poll()
        except BaseException:
            self.kill()
            raise
        if error := inquiry.verdict(final=True):
            if waiting or any(isinstance(x, Setback) and not x.raised for x in outcomes.values()):
                self.kill()
                error.add_note("The workers were stopped. The executor can be started again.")
            raise error
        return [outcomes[rank][0] for rank in range(len(actors))]

    def submit(self, task: Call) -> list[Any]:
        sent, names = ray.put(task), self._venue.workers
        return [actor.perform.remote(sent, names[r]) for r, actor in enumerate(self._actors)]

    def close(self) -> None:
        try:
            if self._actors and ray.is_initialized():
                replies = [actor.leave.remote() for actor in self._actors]
                ray.wait(replies, num_returns=len(replies), timeout=SECONDS_TO_REPORT)
        finally:
            self.kill()

    def kill(self) -> None:
        self._held.close()

    def _seat(self) -> None:
        ticket = self._venue.ticket
        waiting = {actor.take_seat.remote(ticket, i): i for i, actor in enumerate(self._actors)}
        while waiting:
            ready = ray.wait(list(waiting), timeout=_NAP)[0]
            self._venue.check()
            for reply in ready:
                index = waiting.pop(reply)
                try:
                    ray.get(reply)
                except RayError as error:
                    cause = getattr(error, "cause", None)
                    told = isinstance(cause, CommError)
                    message = str(cause) if told else f"worker {index} did not start: {error}"
                    raise CommError(message) from None
        ranks = self._venue.ranks
        self._actors = [self._actors[index] for index in sorted(ranks, key=ranks.__getitem__)]

    def _release(self) -> None:
        actors, self._actors = self._actors, []
        # After `ray.shutdown()` they are gone, and any call would start a new Ray.
        if ray.is_initialized():
            for actor in actors:
                ray.kill(actor)
            if self._own_group is not None:
                ray.util.remove_placement_group(self._own_group)


def _outcome(reply: Any) -> Returned | Setback:
    try:
        outcome: Returned | Setback = ray.get(reply)
    except RayError as error:
        # The function's own errors are caught in the worker, so these are Ray's.
        if isinstance(error, RayTaskError):
            return Setback("could not load the call, or send its result", Raised(str(error), b""))
        return Setback(f"died\n\n{error}")
    return outcome
