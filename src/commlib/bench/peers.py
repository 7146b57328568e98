"""The libraries that commlib is compared with, and the settings worth trying for each."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from commlib.bench import mpi_settings
from commlib.bench.candidates import Candidate, Setting, UnavailableError, commlib_run
from commlib.bench.plan import Plan
from commlib.bench.worker.protocol import COLLECTIVES, backend_title
from commlib.bench.workers import library_version


@dataclass(frozen=True)
class Peer:
    name: str
    #: See `ProgramSpec.library`.
    library: str
    #: Takes the plan, and the Python of the peer's environment.
    settings: Callable[[Plan, str], list[Setting]]
    #: These two are as in `Candidate`.
    program: str = COLLECTIVES
    polls: bool = False
    runs_on_ucx: bool = False
    #: The one device that it serves, if it serves only one.
    device: str | None = None
    #: How its version must start, where several peers have one adapter.
    vendor: str = ""

    def find(
        self,
        plan: Plan,
        location: str,
        version_of: Callable[[Plan, Candidate], str] = library_version,
    ) -> Candidate:
        """Find the peer in an environment, given as its folder or its Python."""
        if plan.transport == "ucx" and not self.runs_on_ucx:
            raise UnavailableError("it is not timed over UCX")
        if self.device not in (None, plan.device):
            raise UnavailableError(f"it needs --device {self.device}")
        python = python_in(location)
        found = Candidate(self.name, self.library, self.program, python=python, polls=self.polls)
        version = version_of(plan, found)
        if not version.startswith(self.vendor):
            raise UnavailableError(f"{python} has {version}")
        settings = self.settings(plan, python)
        if self.library == "mpi":
            settings += mpi_settings.mpi4py_variants(settings)
        if self.library == "torch:commlib":  # It counts as commlib, which gets only its defaults.
            return replace(found, version=version, settings=settings[:1])
        return replace(found, version=version, settings=settings, is_peer=True)


def python_in(location: str) -> str:
    return str(Path(location, "bin", "python")) if os.path.isdir(location) else location


def _horovod(plan: Plan, python: str) -> list[Setting]:
    def setting(cycle: str) -> Setting:
        mpi = mpi_settings.any_mpi(plan, python, {"HOROVOD_CYCLE_TIME": cycle})[0]
        return replace(mpi, name=f"cycle {cycle} ms")

    # A call waits for the next cycle, whose default is 1 ms. With none, that thread takes a core.
    return [setting("0.1"), setting("0")]


def torch_settings(plan: Plan) -> list[Setting]:
    """Return the settings for a back end of `torch.distributed`. commlib's takes the first."""
    loopback = {} if plan.hosts else {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    env = {**mpi_settings.KEEP_FREED_MEMORY, **loopback}
    launcher = commlib_run(plan, env)
    # A back end hands each call to other threads, which may gain from a second core.
    return [Setting("bound", launcher, env), Setting("unbound", [*launcher, "--no-bind"], env)]


def _deepspeed(plan: Plan, python: str) -> list[Setting]:
    if plan.hosts or plan.transport == "tcp":
        raise UnavailableError("it is timed only over shared memory on this host")
    bound = torch_settings(plan)[0]
    return [replace(bound, name=v, options={"variant": v}) for v in ("function", "operator")]


def _backend(name: str, device: str | None = None) -> Peer:
    title = backend_title(name)
    return Peer(title, f"torch:{name}", lambda plan, _: torch_settings(plan), device=device)


#: The peers of the collectives, by their names in `--peer`.
PEERS = {
    "openmpi": Peer("Open MPI", "mpi", mpi_settings.open_mpi, runs_on_ucx=True, vendor="Open MPI"),
    "mpich": Peer("MPICH", "mpi", mpi_settings.mpich, vendor="MPICH"),
    "intelmpi": Peer("Intel MPI", "mpi", mpi_settings.intel_mpi, vendor="Intel MPI"),
    "gloo": _backend("gloo"),
    "nccl": _backend("nccl", "cuda"),
    "xccl": _backend("xccl", "xpu"),
    "hccl": _backend("hccl", "npu"),
    "horovod": Peer("Horovod", "horovod", _horovod, polls=True),
    "deepspeed": Peer("DeepSpeed", "deepspeed", _deepspeed, device="cpu"),
    "mpi": Peer("MPI", "mpi", mpi_settings.any_mpi),
}


def peer(key: str) -> Peer:
    """Return the peer for a key of `PEERS`, or for "torch:" and the name of a back end."""
    return PEERS.get(key) or _backend(key.removeprefix("torch:"))
