"""The Ray actor that is one rank."""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import ray

from commlib.ray import ray_logger
from commlib.runtime.elastic import Worker, work
from commlib.runtime.seat import Seat, Ticket
from commlib.runtime.setbacks import SECONDS_TO_REPORT, Inquiry, Setback, attempt
from commlib.runtime.worker import Returned


class Call(NamedTuple):
    """A call for every worker."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    role: Literal["function", "constructor", "method"]
    """A constructor's result is kept as the executable, which is a method's first argument."""
    log_queue: Any = None
    """The actor that takes what `ray_logger.log` is given."""

    def do(self, executable: Any) -> Any:
        ray_logger.deliver_to(self.log_queue)
        args = (executable, *self.args) if self.role == "method" else self.args
        return self.fn(*args, **self.kwargs)


# An elastic worker's tasks, as ObjectRefs. The driver's own pickling could not carry those.
_assignment: list[Any] = []


def do_assignment() -> Any:
    """Make the executable, if there is one, and then the call."""
    result = None
    for task in ray.get(_assignment):
        result = task.do(result)
    return result


class CommlibWorker:
    """Ray shows this name before each line of a worker's output."""

    def __init__(self) -> None:
        self._executable: Any = None

    # The ticket is no argument of __init__: Ray keeps those in its table of actors.
    def take_seat(self, ticket: Ticket, index: int) -> None:
        node = ray.get_runtime_context().get_node_id()
        self._seat = Seat(ticket, index, node=node, gpus=_own_gpus())

    def attempt(self, task: Call) -> Returned | Setback:
        outcome = attempt(task.do, self._executable)
        _flush()
        if task.role == "constructor" and isinstance(outcome, Returned):
            self._executable = outcome.value
            return Returned(None)
        return outcome

    def perform(self, task: Call, name: str) -> Any:
        """For `run_remote`, where no driver weighs the failures."""
        outcome = self.attempt(task)
        if isinstance(outcome, Returned):
            return outcome.value
        if outcome.lost:
            # `ray.get` raises the first error that it meets, which should be the cause.
            time.sleep(SECONDS_TO_REPORT)
        inquiry = Inquiry({self._seat.rank: name})
        inquiry.hear(self._seat.rank, outcome)
        error = inquiry.verdict()
        assert error is not None
        raise error

    def serve(self, worker: Worker, call: bytes, tasks: list[Any], gpus_on_node: int) -> bytes:
        """Be a worker of an elastic job, to the end."""
        _assignment[:] = tasks
        own = {"COMMLIB_HOST_ID": ray.get_runtime_context().get_node_id()}
        if gpus := _own_gpus():
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            every = listed.split(",") if listed else map(str, range(gpus_on_node))
            others, before = [gpu for gpu in every if gpu not in gpus], worker.slot * len(gpus)
            # Ray chose this worker's GPUs, and the driver its local rank, which must index them.
            own["CUDA_VISIBLE_DEVICES"] = ",".join(others[:before] + gpus + others[before:])
        try:
            return work(worker._replace(env={**worker.env, **own}), call)
        finally:
            _flush()

    def leave(self) -> None:
        """Do what the interpreter's exit would, since the actor is about to be killed."""
        self._executable = None
        if basics := sys.modules.get("commlib.training.basics"):
            basics.shutdown()
        _flush()


def _own_gpus() -> list[str]:
    return [str(each) for each in ray.get_runtime_context().get_accelerator_ids().get("GPU", [])]


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
