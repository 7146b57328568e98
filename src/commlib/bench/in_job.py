"""The harness under another launcher. Every rank runs the schedule, and loads every library."""

import contextlib
import dataclasses
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import commlib
from commlib.bench import ucx
from commlib.bench.candidates import Candidate, Setting, UnavailableError
from commlib.bench.harness import Harness, Workload
from commlib.bench.peers import Peer
from commlib.bench.plan import Plan
from commlib.bench.worker.protocol import WorkerCall
from commlib.bench.worker.serving import CallHandler
from commlib.bench.workers import value_of
from commlib.rendezvous import schedulers


class _InJobWorkers:
    """The job's own ranks, which each make a call and then exchange the replies."""

    def __init__(self, comm: "commlib.Communicator", handler: CallHandler, name: str) -> None:
        self._comm, self._handler, self._name = comm, handler, name

    def call(self, method: str, timeout: float, /, **arguments: Any) -> list[Any]:
        # A call into a peer cannot be interrupted, so a timeout ends the process.
        timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), self._give_up, [timeout])
        timer.start()
        try:
            reply = self._handler.answer(WorkerCall(method, arguments))
        finally:
            timer.cancel()
        return [value_of(each) for each in self._comm.allgather_object(reply)]

    def pause(self) -> None:
        pass

    def close(self, *, failed: bool) -> set[str]:
        return set()  # MPI cannot start twice, so `open_harness` closes the libraries.

    def _give_up(self, timeout: float) -> None:
        message = f"commlib bench: {self._name} gave no result in {timeout:g} s"
        print(f"{message} on rank {self._comm.rank}", file=sys.stderr, flush=True)
        os._exit(1)


@contextlib.contextmanager
def open_harness(
    plan: Plan, workload: Workload[Any], peers: Mapping[Peer, str]
) -> Iterator[Harness]:
    """Join the job. The harness's plan has the job's number of ranks."""
    os.environ["COMMLIB_TRANSPORT"] = plan.transport
    ucx.restrict_this_process(plan)
    found: dict[str, Candidate | str] = {}
    handlers: dict[str, CallHandler] = {}
    for peer, location in peers.items():
        as_launched = dataclasses.replace(peer, settings=lambda *_: [Setting("as launched")])
        try:
            found[peer.name] = candidate = as_launched.find(plan, location, _version_here)
        except UnavailableError as error:
            found[peer.name] = str(error)
            continue
        if not candidate.library.startswith("torch:"):
            # MPI needs the launcher's channel before commlib takes it.
            handlers[peer.name] = CallHandler(candidate.spec(plan, {}))
            handlers[peer.name].answer(WorkerCall("hello"))

    with commlib.init() as comm, tempfile.TemporaryDirectory(prefix="commlib-bench-") as folder:
        plan = dataclasses.replace(plan, ranks=comm.size)
        candidates, missing = workload.candidates(plan), []
        for name, each in found.items():
            reasons = comm.allgather_object(each if isinstance(each, str) else None)
            if reason := next(filter(None, reasons), None):
                missing.append(f"{name} is missing: {reason}")
            elif isinstance(each, Candidate):
                candidates.append(each)
        place = comm.rank, comm.size, comm.local_rank
        store = comm.broadcast_object(_store(comm, folder) if comm.rank == 0 else None)

        def start(plan: Plan, candidate: Candidate, setting: Setting) -> _InJobWorkers:
            handler = CallHandler(candidate.spec(plan, setting.options, store=store, place=place))
            return _InJobWorkers(comm, handlers.setdefault(candidate.name, handler), candidate.name)

        yield Harness(plan, candidates, missing, start, reports=comm.rank == 0)
        comm.barrier()
        for handler in reversed(handlers.values()):
            handler.answer(WorkerCall("close"))
        comm.barrier()  # Rank 0's folder may hold PyTorch's store.


def _version_here(plan: Plan, candidate: Candidate) -> str:
    if Path(candidate.python).parent != Path(sys.executable).parent:
        raise UnavailableError("under a launcher, a peer must be in commlib's own environment")
    if candidate.library == "mpi" and not schedulers.started_several():
        raise UnavailableError("start this with its mpirun, or with no launcher")
    reply = CallHandler(candidate.spec(plan, {})).answer(WorkerCall("version"))
    if reply.error:
        raise UnavailableError(reply.error)
    return str(reply.value)


def _store(comm: "commlib.Communicator", folder: str) -> str:
    """On rank 0: return the `init_method` for `torch.distributed`."""
    if comm.local_size == comm.size:
        return Path(folder, "store").as_uri()
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        return "env://"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://{socket.gethostname()}:{probe.getsockname()[1]}"
