"""The Ray actor that is one rank."""

import dataclasses
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import ray

from commlib._util import cleanup
from commlib.ray import ray_logger
from commlib.rendezvous import variables
from commlib.runtime import addresses, worker
from commlib.runtime.calls import Raised, Returned
from commlib.runtime.events import WorkerExited
from commlib.runtime.failures import WorkerFailure
from commlib.runtime.function import rank_error
from commlib.runtime.providers.base import WorkerSpec
from commlib.status.record import FlightRecord, flight_record

SECONDS_TO_REPORT = 5.0
"""After a failure in a fixed job: how long the other workers have to return or raise."""


class Call(NamedTuple):
    """A call for every worker."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    kind: Literal["function", "constructor", "method"]
    """A constructor's result is kept as the executable, which is a method's first argument."""
    log_queue: Any = None
    """The actor that takes what `ray_logger.log` is given."""

    def run(self, executable: Any) -> Any:
        ray_logger.set_queue(self.log_queue)
        args = (executable, *self.args) if self.kind == "method" else self.args
        return self.fn(*args, **self.kwargs)


class ActorInfo(NamedTuple):
    node: str
    hostname: str
    pid: int
    gpus: list[str]


# An elastic worker's calls, as ObjectRefs. The runtime's own pickling could not carry those.
_elastic_calls: list[Any] = []


def run_elastic_calls() -> Any:
    """Make the executable, if there is one, and then the call."""
    result = None
    for call in ray.get(_elastic_calls):
        result = call.run(result)
    return result


class CommlibWorker:
    """Ray shows this name before each line of a worker's output.

    The job's secret is never an argument of `__init__`: Ray keeps those in its table of actors.
    """

    def __init__(self) -> None:
        self._executable: Any = None
        self._called_at = 0.0

    def describe(self) -> ActorInfo:
        context = ray.get_runtime_context()
        gpus = list(map(str, context.get_accelerator_ids().get("GPU", [])))
        return ActorInfo(context.get_node_id(), socket.gethostname(), os.getpid(), gpus)

    def probe(self, token: addresses.JoinToken) -> addresses.HostInfo:
        return addresses.probe(token)

    def set_variables(self, env: Mapping[str, str]) -> None:
        """Become a rank of a fixed job."""
        os.environ.update({**env, **self._host_id()})

    def attempt(self, call: Call) -> Returned | Raised:
        self._called_at = time.monotonic()
        outcome = worker.attempt(call.run, self._executable)
        _flush()
        if call.kind == "constructor" and isinstance(outcome, Returned):
            self._executable = outcome.value
            return Returned(None)
        return outcome

    def call_or_raise(self, call: Call, rank: int, name: str) -> Any:
        """For `run_remote`, where the driver does not see the failures."""
        outcome = self.attempt(call)
        if isinstance(outcome, Returned):
            return outcome.value
        if outcome.report.lost:
            # `ray.get` raises the first error that it meets, which should be the root cause.
            time.sleep(SECONDS_TO_REPORT)
        raise rank_error(WorkerFailure.raised(rank, name, outcome))

    def flight_record(self) -> FlightRecord:
        """Return the record of the communicators that the latest call used."""
        record, age = flight_record(), (time.monotonic() - self._called_at) * 1000
        record["communicators"] = [
            each
            for each in record["communicators"]
            if any(c["state"] == "running" or c["milliseconds"] <= age for c in each["calls"])
        ]
        return record

    def run_elastic(
        self, spec: WorkerSpec, job_call: bytes, calls: list[Any], gpus_on_node: int
    ) -> WorkerExited:
        """Be a worker of an elastic job, to the end."""
        _elastic_calls[:] = calls
        env = {**spec.env, **self._host_id()}
        if gpus := self.describe().gpus:
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            every = listed.split(",") if listed else map(str, range(gpus_on_node))
            others, before = [gpu for gpu in every if gpu not in gpus], spec.slot * len(gpus)
            # Ray chose this worker's GPUs, and the driver its local rank, which must index them.
            env["CUDA_VISIBLE_DEVICES"] = ",".join(others[:before] + gpus + others[before:])
        try:
            return worker.run_in_process(dataclasses.replace(spec, env=env), job_call)
        finally:
            _flush()

    def shut_down(self) -> None:
        """Do what the interpreter's exit would, since the actor is about to be killed."""
        self._executable = None
        cleanup.run()
        _flush()

    def _host_id(self) -> dict[str, str]:
        """Two Ray nodes on one machine count as two hosts."""
        parts = variables.text("COMMLIB_HOST_ID"), self.describe().node
        return {"COMMLIB_HOST_ID": " ".join(filter(None, parts))}


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
