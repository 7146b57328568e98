"""Who trains, and the settings worth trying for each peer."""

import dataclasses
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from commlib.bench import candidates, peers
from commlib.bench.plan import Plan as AllreducePlan
from commlib.bench.processes import UnavailableError
from commlib.bench.train.plan import Plan

#: The peers on each device. The first is the one that the goals refer to.
PEERS = {"cpu": ("gloo", "horovod"), "cuda": ("nccl", "horovod")}

#: By key of `worker.libraries.LIBRARIES`.
NAMES = {
    "none": "no communication",
    "ddp-commlib": "DDP on commlib",
    "optimizer": "DistributedOptimizer",
    "gloo": "DDP on Gloo",
    "nccl": "DDP on NCCL",
    "horovod": "Horovod",
}

# Every step frees its gradients. glibc would return them to the kernel, and the page faults
# would be charged to whichever candidate allocates anew, or credited to one that does not.
_ENV = {**peers.KEEP_FREED_MEMORY, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

# Saves DDP a copy of the gradients, on any back end.
_DDP_OPTIONS = {"gradient_as_bucket_view": True}


@dataclass(frozen=True)
class Setting(candidates.Setting):
    #: The cores that every rank may use, or None to keep the launcher's binding.
    cores: list[int] | None = None
    #: Keyword arguments for DDP or `DistributedOptimizer`.
    options: Mapping[str, Any] = field(default_factory=dict)
    times_small_allreduce: bool = False


@dataclass(frozen=True)
class Candidate:
    #: A key of `NAMES`.
    library: str
    python: str
    settings: list[Setting]

    @property
    def name(self) -> str:
        return NAMES[self.library]

    @property
    def is_peer(self) -> bool:
        return any(self.library in keys for keys in PEERS.values())


def baseline(plan: Plan, python: str) -> Candidate:
    """Return ranks that only compute. Each release of PyTorch does so at its own speed."""
    return Candidate("none", python, [_default(plan)])


def commlib_candidates(plan: Plan) -> list[Candidate]:
    ddp = dataclasses.replace(_default(plan), options=_DDP_OPTIONS)
    optimizer = dataclasses.replace(_default(plan), times_small_allreduce=True)
    return [
        Candidate("ddp-commlib", sys.executable, [ddp]),
        Candidate("optimizer", sys.executable, [optimizer]),
    ]


def find_peer(plan: Plan, library: str, location: str) -> Candidate:
    """Return a peer in an environment, given as its folder or its Python."""
    python = peers.python_in(location)
    if shutil.which(python) is None:
        raise UnavailableError(f"there is no Python at {python}")
    if python == sys.executable and library == "horovod" and not find_spec("horovod"):
        raise UnavailableError("name an environment that has it with --peer horovod=ENV")
    settings = _horovod(plan, python) if library == "horovod" else _ddp(plan)
    return Candidate(library, python, settings)


def _default(plan: Plan) -> Setting:
    return Setting("default", candidates.commlib_launcher(plan.ranks), _ENV)


def _ddp(plan: Plan) -> list[Setting]:
    def setting(megabytes: int, cores: list[int] | None = None) -> Setting:
        name = f"{megabytes} MB buckets, {'unbound' if cores else 'bound'}"
        options = {**_DDP_OPTIONS, "bucket_cap_mb": megabytes}
        return dataclasses.replace(_default(plan), name=name, cores=cores, options=options)

    # Gloo hands each bucket to other threads, which may gain from a second core.
    return [setting(25, peers.usable_cores()), setting(5), setting(100)]


def _horovod(plan: Plan, python: str) -> list[Setting]:
    mpi = _mpi_setting(plan, python)

    def setting(name: str, **variables: float) -> Setting:
        own = {f"HOROVOD_{key}": str(value) for key, value in variables.items()}
        return Setting(name, mpi.launcher, {**_ENV, **mpi.env, **own})

    # A short cycle answers a small call soonest, and takes the most time from the computation.
    return [
        dataclasses.replace(setting("cycle 0.1 ms", CYCLE_TIME=0.1), times_small_allreduce=True),
        dataclasses.replace(
            setting("cycle 1 ms, a group a layer", CYCLE_TIME=1), options={"groups": plan.layers}
        ),
        setting("cycle 5 ms, no fusion", CYCLE_TIME=5, FUSION_THRESHOLD=0),
    ]


def _mpi_setting(plan: Plan, python: str) -> candidates.Setting:
    """Return how the allreduce benchmark starts the MPI that is beside `python`."""
    command = [peers.mpiexec(python), "--version"]
    try:
        version = subprocess.run(command, capture_output=True, timeout=plan.timeout).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(str(error)) from None
    mpi = peers.PEERS["mpich" if b"HYDRA" in version else "openmpi"]
    return mpi.settings(AllreducePlan(ranks=plan.ranks), python)[0]
