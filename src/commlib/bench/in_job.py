"""The benchmark under another launcher. Every rank runs the schedule, and holds every library."""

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
from commlib.bench.candidates import Candidate, Setting, commlib_candidates
from commlib.bench.harness import Harness
from commlib.bench.peers import Peer, peer, python_in
from commlib.bench.plan import Plan
from commlib.bench.processes import UnavailableError
from commlib.bench.worker.protocol import WorkerSpec
from commlib.bench.worker.rank import RequestHandler, load_library
from commlib.bench.workers import value_of
from commlib.rendezvous import schedulers

_AS_LAUNCHED = "as launched"


class _InJobWorkers:
    """A workers of the job's own ranks, which exchange their answers."""

    def __init__(self, comm: commlib.Communicator, server: RequestHandler, name: str) -> None:
        self._comm, self._server, self._name = comm, server, name

    def ask(self, method: str, timeout: float, /, **arguments: Any) -> list[Any]:
        # Nothing can take a rank out of a peer's call, and so all end.
        watchdog = threading.Timer(timeout, self._give_up, [timeout])
        watchdog.start()
        try:
            reply = self._server.answer(method, arguments)
        finally:
            watchdog.cancel()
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
def open_harness(plan: Plan, peers: Mapping[str, str]) -> Iterator[Harness]:
    """Join the job. The harness's plan has its number of ranks."""
    os.environ["COMMLIB_TRANSPORT"] = plan.transport
    ucx.restrict_this_process(plan)
    found: dict[str, Candidate | str] = {}
    servers: dict[str, RequestHandler] = {}
    for key, location in peers.items():
        try:
            found[key] = candidate = _find(peer(key), plan, location)
        except (UnavailableError, ImportError, OSError, RuntimeError) as error:
            found[key] = str(error)
            continue
        if not candidate.library.startswith("torch:"):
            # MPI needs the launcher's channel before commlib takes it.
            servers[candidate.name] = RequestHandler(plan.worker_spec(candidate.library))
            servers[candidate.name].answer("hello", {})

    with commlib.init() as comm, tempfile.TemporaryDirectory(prefix="commlib-bench-") as folder:
        plan = dataclasses.replace(plan, ranks=comm.size)
        candidates, missing = commlib_candidates(plan), []
        for key, outcome in found.items():
            reasons = comm.allgather_object(outcome if isinstance(outcome, str) else None)
            if reason := next(filter(None, reasons), None):
                missing.append(f"{peer(key).name} is missing: {reason}")
            elif isinstance(outcome, Candidate):
                candidates.append(outcome)
        place = [comm.rank, comm.size, comm.local_rank]
        store = comm.broadcast_object(_store(comm, folder) if comm.rank == 0 else None)

        def start(plan: Plan, candidate: Candidate, setting: Setting) -> _InJobWorkers:
            job = plan.worker_spec(candidate.library, store=store, place=place)
            return _InJobWorkers(
                comm, servers.setdefault(candidate.name, RequestHandler(job)), candidate.name
            )

        harness = Harness(plan, candidates, missing, start)
        harness.reports = comm.rank == 0
        yield harness
        comm.barrier()
        for server in reversed(servers.values()):
            server.close()
        comm.barrier()  # Rank 0's folder may hold PyTorch's store.


def _find(chosen: Peer, plan: Plan, location: str) -> Candidate:
    chosen.check(plan)
    if Path(python_in(location)).parent != Path(sys.executable).parent:
        raise UnavailableError("under a launcher, a peer must be in commlib's own environment")
    if chosen.library == "mpi" and not schedulers.started_several():
        raise UnavailableError("start this with its mpirun, or with no launcher")
    version = load_library(WorkerSpec(chosen.library, device=plan.device))
    return chosen.candidate(sys.executable, version, lambda: [Setting(_AS_LAUNCHED, [])])


def _store(comm: commlib.Communicator, folder: str) -> str:
    """On rank 0: return where the ranks of `torch.distributed` can meet."""
    if comm.local_size == comm.size:
        return Path(folder, "store").as_uri()
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        return "env://"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://{socket.gethostname()}:{probe.getsockname()[1]}"
