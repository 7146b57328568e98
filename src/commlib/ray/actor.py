"""The Ray actor that is one rank."""

import dataclasses
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, NamedTuple

import ray

from commlib._rpc import keys
from commlib._util import cleanup
from commlib.ray import ray_logger
from commlib.ray.client import DriverClient
from commlib.ray.protocol import Handle
from commlib.ray.serialization import deserialize, serialize
from commlib.rendezvous import variables
from commlib.runtime import addresses, worker
from commlib.runtime.calls import Returned, dump_call
from commlib.runtime.forwarder import OutputForwarder
from commlib.status.record import flight_record


class Call(NamedTuple):
    """A call for every worker."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    kind: Literal["function", "constructor", "method"]
    """A constructor's result is kept as the executable, which is a method's first argument."""
    has_callbacks: bool = False

    def run(self, executable: Any, driver: DriverClient) -> Any:
        args = (executable, *self.args) if self.kind == "method" else self.args
        with ray_logger.sending_to(driver.log if self.has_callbacks else None):
            return self.fn(*args, **self.kwargs)


class SerializationFailed(NamedTuple):
    """The outcome of a call that could not be loaded, or whose result could not be pickled."""

    traceback: str


class Reply(NamedTuple):
    outcome: Handle
    has_returned: bool
    """Whether that is a `Returned`, and not a `Raised` or a `SerializationFailed`."""


class ActorInfo(NamedTuple):
    node: str
    hostname: str
    pid: int
    gpus: list[str]
    public_key: bytes


# An elastic worker's calls. The runtime's own pickling could not carry the ObjectRefs in them.
_elastic_calls: list[tuple[Handle, DriverClient]] = []


def _run_elastic_calls() -> Any:
    """Make the executable, if there is one, and then the call."""
    result = None
    for handle, driver in _elastic_calls:
        result = driver.get(handle).run(result, driver)
    return result


class CommlibWorker:
    """Others can read the arguments and the results of these methods, and their exceptions.

    So those hold only public keys, addresses and `Handle`s.
    """

    _driver: DriverClient

    def __init__(self) -> None:
        self._key_pair = keys.KeyPair()
        self._forwarder: OutputForwarder | None = None
        self._executable: Any = None
        self._called_at = 0.0

    def describe(self) -> ActorInfo:
        context = ray.get_runtime_context()
        gpus = list(map(str, context.get_accelerator_ids().get("GPU", [])))
        node = context.get_node_id()
        return ActorInfo(node, socket.gethostname(), os.getpid(), gpus, self._key_pair.public)

    def set_driver(self, token: addresses.SealedToken) -> None:
        """It must precede any method that takes or returns a `Handle`."""
        self._driver = DriverClient(token.unseal(self._key_pair))

    def probe(self, token: Handle) -> addresses.HostInfo:
        return addresses.probe(self._driver.get(token))

    def become_rank(self, rank: int, env: Handle) -> None:
        """Become a rank of a fixed job."""
        self._forwarder = OutputForwarder(self._driver.token, rank)
        os.environ.update({**self._driver.get(env), **self._host_id()})

    def attempt(self, handle: Handle) -> Reply:
        self._called_at = time.monotonic()
        serialized = self._driver.fetch(handle)
        try:
            call: Call = deserialize(*serialized)
            del serialized  # It is as large as the arguments.
            outcome = worker.attempt(call.run, self._executable, self._driver)
            if call.kind == "constructor" and isinstance(outcome, Returned):
                self._executable, outcome = outcome.value, Returned(None)
            serialized, has_returned = serialize(outcome), isinstance(outcome, Returned)
        except Exception:
            serialized, has_returned = serialize(SerializationFailed(traceback.format_exc())), False
        _flush()
        return Reply(self._driver.send(serialized), has_returned)

    def flight_record(self) -> Handle:
        """Return the record of the communicators that the latest call used."""
        record, age = flight_record(), (time.monotonic() - self._called_at) * 1000
        record["communicators"] = [
            each
            for each in record["communicators"]
            if any(c["state"] == "running" or c["milliseconds"] <= age for c in each["calls"])
        ]
        return self._driver.put(record)

    def run_elastic(self, worker_spec: Handle, calls: list[Handle], gpus_on_node: int) -> Handle:
        """Be a worker of an elastic job, to the end, and return its `WorkerExited`."""
        _elastic_calls[:] = [(call, self._driver) for call in calls]
        spec = self._driver.get(worker_spec)
        env = {**spec.env, **self._host_id()}
        if gpus := self.describe().gpus:
            listed = os.environ.get("CUDA_VISIBLE_DEVICES")
            every = listed.split(",") if listed else map(str, range(gpus_on_node))
            others, before = [gpu for gpu in every if gpu not in gpus], spec.slot * len(gpus)
            # Ray chose this worker's GPUs, and the driver its local rank, which must index them.
            env["CUDA_VISIBLE_DEVICES"] = ",".join(others[:before] + gpus + others[before:])
        with closing(OutputForwarder(self._driver.token, spec.id)):
            spec = dataclasses.replace(spec, env=env)
            exited = worker.run_in_process(spec, dump_call(_run_elastic_calls))
        return self._driver.put(exited)

    def shut_down(self) -> None:
        """Do what the interpreter's exit would, since the actor is about to be killed."""
        self._executable = None
        cleanup.run()
        if self._forwarder is not None:
            self._forwarder.close()

    def _host_id(self) -> dict[str, str]:
        """Two Ray nodes on one machine count as two hosts."""
        parts = variables.text("COMMLIB_HOST_ID"), self.describe().node
        return {"COMMLIB_HOST_ID": " ".join(filter(None, parts))}


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
