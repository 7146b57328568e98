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
from commlib.bench.contenders import Contender, Setting, commlib_contenders
from commlib.bench.crew import value_of
from commlib.bench.lineup import Lineup
from commlib.bench.peers import Peer, peer, python_in
from commlib.bench.plan import Plan
from commlib.bench.processes import UnavailableError
from commlib.bench.worker.protocol import Job
from commlib.bench.worker.rank import Server, examine
from commlib.rendezvous import schedulers

_AS_LAUNCHED = "as launched"


class _Resident:
    """A crew of the job's own ranks, which exchange their answers."""

    def __init__(self, comm: commlib.Communicator, server: Server, name: str) -> None:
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

    def rest(self) -> None:
        pass

    def close(self, *, failed: bool) -> set[str]:
        return set()  # MPI cannot start twice, so `line_up` closes the libraries.

    def _give_up(self, timeout: float) -> None:
        message = f"commlib bench: {self._name} gave no result in {timeout:g} s"
        print(f"{message} on rank {self._comm.rank}", file=sys.stderr, flush=True)
        os._exit(1)


@contextlib.contextmanager
def line_up(plan: Plan, peers: Mapping[str, str]) -> Iterator[Lineup]:
    """Join the job. The lineup's plan has its number of ranks."""
    os.environ["COMMLIB_TRANSPORT"] = plan.transport
    ucx.restrict_this_process(plan)
    found: dict[str, Contender | str] = {}
    servers: dict[str, Server] = {}
    for key, location in peers.items():
        try:
            found[key] = contender = _find(peer(key), plan, location)
        except (UnavailableError, ImportError, OSError, RuntimeError) as error:
            found[key] = str(error)
            continue
        if not contender.library.startswith("torch:"):
            # MPI needs the launcher's channel before commlib takes it.
            servers[contender.name] = Server(plan.job(contender.library))
            servers[contender.name].answer("hello", {})

    with commlib.init() as comm, tempfile.TemporaryDirectory(prefix="commlib-bench-") as folder:
        plan = dataclasses.replace(plan, ranks=comm.size)
        contenders, missing = commlib_contenders(plan), []
        for key, outcome in found.items():
            reasons = comm.allgather_object(outcome if isinstance(outcome, str) else None)
            if reason := next(filter(None, reasons), None):
                missing.append(f"{peer(key).name} is missing: {reason}")
            elif isinstance(outcome, Contender):
                contenders.append(outcome)
        place = [comm.rank, comm.size, comm.local_rank]
        store = comm.broadcast_object(_store(comm, folder) if comm.rank == 0 else None)

        def start(plan: Plan, contender: Contender, setting: Setting) -> _Resident:
            job = plan.job(contender.library, store=store, place=place)
            return _Resident(comm, servers.setdefault(contender.name, Server(job)), contender.name)

        lineup = Lineup(plan, contenders, missing, start)
        lineup.reports = comm.rank == 0
        yield lineup
        comm.barrier()
        for server in reversed(servers.values()):
            server.close()
        comm.barrier()  # Rank 0's folder may hold PyTorch's store.


def _find(chosen: Peer, plan: Plan, location: str) -> Contender:
    chosen.check(plan)
    if Path(python_in(location)).parent != Path(sys.executable).parent:
        raise UnavailableError("under a launcher, a peer must be in commlib's own environment")
    if chosen.library == "mpi" and not schedulers.started_several():
        raise UnavailableError("start this with its mpirun, or with no launcher")
    version = examine(Job(chosen.library, device=plan.device))
    return chosen.contender(sys.executable, version, lambda: [Setting(_AS_LAUNCHED, [])])


def _store(comm: commlib.Communicator, folder: str) -> str:
    """On rank 0: return where the ranks of `torch.distributed` can meet."""
    if comm.local_size == comm.size:
        return Path(folder, "store").as_uri()
    if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        return "env://"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://{socket.gethostname()}:{probe.getsockname()[1]}"
