"""The libraries that train, and the settings worth trying for each peer."""

import functools
import sys

from commlib.bench import mpi_settings
from commlib.bench.candidates import Candidate, Setting, commlib_run
from commlib.bench.peers import Peer
from commlib.bench.plan import Plan
from commlib.bench.worker.protocol import TRAINING

BASELINE = "no communication"
OURS = ("DDP on commlib", "DistributedOptimizer")
#: The peers on each device, by their names in `--peer`. Ratios are to the first.
PEERS = {
    "cpu": {"gloo": "DDP on Gloo", "horovod": "Horovod"},
    "cuda": {"nccl": "DDP on NCCL", "horovod": "Horovod"},
}

_SHORT_CYCLE = "cycle 0.1 ms"

# Every step frees its gradients. glibc would return them to the kernel, and the page faults
# would count against whichever candidate allocates them again.
_ENV = {**mpi_settings.KEEP_FREED_MEMORY, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

# Saves DDP a copy of the gradients, on any back end.
_DDP_OPTIONS = {"gradient_as_bucket_view": True}


def baseline(plan: Plan, python: str = sys.executable) -> Candidate:
    """Return ranks that only compute. Each release of PyTorch does so at its own speed."""
    return Candidate(BASELINE, "none", TRAINING, [_default(plan)], python)


def commlib_candidates(plan: Plan) -> list[Candidate]:
    return [
        Candidate(OURS[0], "ddp-commlib", TRAINING, [_default(plan, **_DDP_OPTIONS)]),
        Candidate(OURS[1], "optimizer", TRAINING, [_default(plan)]),
    ]


def peers(device: str, layers: int) -> dict[str, Peer]:
    horovod = functools.partial(_horovod, layers)
    return {
        key: Peer(name, key, horovod if key == "horovod" else _ddp, TRAINING, key == "horovod")
        for key, name in PEERS[device].items()
    }


def times_small_allreduce(candidate: Candidate, setting: Setting) -> bool:
    return candidate.library == "optimizer" or setting.name == _SHORT_CYCLE


def _default(plan: Plan, **options: object) -> Setting:
    return Setting("default", commlib_run(plan), _ENV, options)


def _ddp(plan: Plan, python: str) -> list[Setting]:
    def setting(megabytes: int, bind: bool = True) -> Setting:
        name = f"{megabytes} MB buckets, {'bound' if bind else 'unbound'}"
        launcher = commlib_run(plan) + ["--no-bind"] * (not bind)
        return Setting(name, launcher, _ENV, {**_DDP_OPTIONS, "bucket_cap_mb": megabytes})

    # Gloo hands each bucket to other threads, which may gain from a second core.
    return [setting(25, bind=False), setting(5), setting(100)]


def _horovod(layers: int, plan: Plan, python: str) -> list[Setting]:
    mpi = mpi_settings.any_mpi(Plan(ranks=plan.ranks), python)[0]

    def setting(name: str, variables: dict[str, float], **options: object) -> Setting:
        own = {f"HOROVOD_{key}": str(value) for key, value in variables.items()}
        return Setting(name, mpi.launcher, {**_ENV, **mpi.env, **own}, options)

    # A short cycle answers a small call soonest, and takes the most time from the computation.
    return [
        setting(_SHORT_CYCLE, {"CYCLE_TIME": 0.1}),
        setting("cycle 1 ms, a group a layer", {"CYCLE_TIME": 1}, groups=layers),
        setting("cycle 5 ms, no fusion", {"CYCLE_TIME": 5, "FUSION_THRESHOLD": 0}),
    ]
