"""The libraries that commlib is compared with, and the settings worth trying for each."""

import dataclasses
import os
import re
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from commlib.bench import mpi_settings
from commlib.bench.candidates import Candidate, Setting, commlib_setting
from commlib.bench.mpi_settings import KEEP_FREED_MEMORY, mpiexec, usable_cores
from commlib.bench.plan import Plan
from commlib.bench.processes import UnavailableError, library_version
from commlib.bench.worker.libraries.torch import title
from commlib.bench.worker.protocol import START_TIMEOUT, WorkerSpec

__all__ = ["KEEP_FREED_MEMORY", "PEERS", "Peer", "mpiexec", "peer", "python_in", "usable_cores"]


@dataclass(frozen=True)
class Peer:
    name: str
    #: See `WorkerSpec.library`.
    library: str
    settings: Callable[[Plan, str], list[Setting]]
    runs_on_ucx: bool = False
    #: The one device that it serves, if it serves only one.
    device: str | None = None
    polls: bool = False

    def find(self, plan: Plan, location: str) -> Candidate:
        """Find the peer in an environment, given as its folder or its Python."""
        self.check(plan)
        python = python_in(location)
        version = library_version(python, WorkerSpec(self.library, device=plan.device))
        return self.candidate(python, version, lambda: self.settings(plan, python))

    def check(self, plan: Plan) -> None:
        if plan.transport == "ucx" and not self.runs_on_ucx:
            raise UnavailableError("it is not timed over UCX")
        if self.device not in (None, plan.device):
            raise UnavailableError(f"it needs --device {self.device}")

    def candidate(
        self, python: str, version: str, settings: Callable[[], list[Setting]]
    ) -> Candidate:
        if self.name != "MPI" and not version.startswith(self.name):
            raise UnavailableError(f"{python} has {version}")
        # Our own back end is compared with the peers, as commlib is, and with only its defaults.
        is_peer = self.library != "torch:commlib"
        chosen = settings() if is_peer else settings()[:1]
        return Candidate(self.name, self.library, python, version, chosen, is_peer, self.polls)


def python_in(location: str) -> str:
    return str(Path(location, "bin", "python")) if os.path.isdir(location) else location


def _mpi_beside(plan: Plan, python: str, extra: dict[str, str] | None = None) -> list[Setting]:
    try:
        command = [mpiexec(python), "--version"]
        version = subprocess.run(command, capture_output=True, timeout=START_TIMEOUT).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(str(error)) from None
    if re.search(b"Open ?(MPI|RTE)", version):
        return mpi_settings.open_mpi(plan, python, extra)
    return mpi_settings.mpich(plan, python, extra)  # Most others descend from it.


def _horovod(plan: Plan, python: str) -> list[Setting]:
    def setting(cycle: str) -> Setting:
        mpi = _mpi_beside(plan, python, {"HOROVOD_CYCLE_TIME": cycle})[0]
        return dataclasses.replace(mpi, name=f"cycle {cycle} ms")

    # A call waits for the next cycle, whose default is 1 ms. With none, that thread takes a core.
    return [setting("0.1"), setting("0")]


def _torch(plan: Plan, python: str) -> list[Setting]:
    loopback = {} if plan.hosts else {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    bound = commlib_setting(plan, "bound", {**KEEP_FREED_MEMORY, **loopback})
    # A back end hands each call to other threads, which may gain from a second core.
    unbound = dataclasses.replace(bound, name="unbound", launcher=[*bound.launcher, "--no-bind"])
    return [bound, unbound]


def _backend(name: str, device: str | None = None) -> Peer:
    return Peer(title(name), f"torch:{name}", _torch, device=device)


PEERS = {
    "openmpi": Peer("Open MPI", "mpi", mpi_settings.open_mpi, runs_on_ucx=True),
    "mpich": Peer("MPICH", "mpi", mpi_settings.mpich),
    "gloo": _backend("gloo"),
    "nccl": _backend("nccl", "cuda"),
    "xccl": _backend("xccl", "xpu"),
    "hccl": _backend("hccl", "npu"),
    "horovod": Peer("Horovod", "horovod", _horovod, polls=True),
    "mpi": Peer("MPI", "mpi", _mpi_beside),
}


def peer(key: str) -> Peer:
    """Return the peer for a key of `PEERS`, or for "torch:" and the name of a back end."""
    return PEERS.get(key) or _backend(key.removeprefix("torch:"))
