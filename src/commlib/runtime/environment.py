"""The variables that ranks start with."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

from commlib.rendezvous.variables import WORKER
from commlib.runtime.addresses import HostInfo, own_identity

SECRET = "COMMLIB_SECRET"
CALL_FILES = "COMMLIB_CALL_FILES"
"""Tells a worker the descriptors of its function's call and of its reply."""

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# What Python needs in order to start and to find commlib.
_INTERPRETER = (
    "PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONNOUSERSITE", "PYTHONUSERBASE",
)  # fmt: skip
_FORWARDED = (
    *_INTERPRETER, *_THREAD_COUNTS, "COMMLIB_*", "NCCL_*", "UCX_*", "HOROVOD_*", "BYTEPS_*",
    "PYTHON*", "CONDA_*", "VIRTUAL_ENV", "LANG", "LC_*",
)  # fmt: skip
# A cluster manager looks after Python and its paths.
_FORWARDED_IN_A_CLUSTER = ("COMMLIB_", "HOROVOD_", "NCCL_", "UCX_")
# These describe one host, or one login there, so they go along only by their exact name.
_OF_THE_LOGIN = (
    "_", "BASH_FUNC_*", "DBUS_*", "DISPLAY", "HOME", "HOST", "HOSTNAME", "KRB5CCNAME", "LOGNAME",
    "OLDPWD", "PWD", "SHELL", "SHLVL", "SSH_*", "TMPDIR", "USER", "XAUTHORITY", "XDG_RUNTIME_DIR",
    "XDG_SESSION_*", "COMMLIB_HOST_ID",
)  # fmt: skip


def forwarded(patterns: Iterable[str]) -> dict[str, str]:
    """Return those of this process's variables that go to other hosts."""
    asked = list(patterns)
    # A package's activation script sets variables such as CUDA_HOME, under any name.
    homes = {sys.prefix, os.environ.get("CONDA_PREFIX", "")} - {"", "/", "/usr", "/usr/local"}

    def goes(name: str, value: str) -> bool:
        if _matches(name, _OF_THE_LOGIN):
            return name in asked
        into_home = any(f"{home}/" in f"{value}/" for home in homes)
        return into_home or _matches(name, [*_FORWARDED, *asked])

    return {name: value for name, value in os.environ.items() if goes(name, value)}


def interpreter_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _INTERPRETER if name in os.environ}


def cluster_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return `Job.env` for a cluster manager's workers: the driver's settings, and then `env`."""
    own = {k: v for k, v in forwarded(()).items() if k.startswith(_FORWARDED_IN_A_CLUSTER)}
    return own | dict(env)


def rank_variables(workers: Mapping[int, tuple[str, int]]) -> dict[int, dict[str, str]]:
    """Return the variables that tell each worker its rank, as torchrun and Horovod name them.

    `workers` has each one's machine and local rank. Ranks are numbered machine by machine.
    """
    machines: dict[str, dict[int, int]] = {}
    # Horovod's cross communicator joins the ranks that have the same local rank.
    columns: dict[int, list[int]] = {}
    for worker, (machine, local_rank) in workers.items():
        machines.setdefault(machine, {})[local_rank] = worker
    for local in machines.values():
        for local_rank, worker in local.items():
            columns.setdefault(local_rank, []).append(worker)
    found: dict[int, dict[str, str]] = {}
    for group, (machine, local) in enumerate(machines.items()):
        for local_rank, worker in local.items():
            values = {
                "RANK": len(found),
                "WORLD_SIZE": len(workers),
                "LOCAL_RANK": local_rank,
                "LOCAL_WORLD_SIZE": max(local) + 1,
                "GROUP_RANK": group,
                "GROUP_WORLD_SIZE": len(machines),
                "HOROVOD_RANK": len(found),
                "HOROVOD_SIZE": len(workers),
                "HOROVOD_LOCAL_RANK": local_rank,
                "HOROVOD_LOCAL_SIZE": max(local) + 1,
                "HOROVOD_CROSS_RANK": columns[local_rank].index(worker),
                "HOROVOD_CROSS_SIZE": len(columns[local_rank]),
                "HOROVOD_HOSTNAME": machine.rpartition("@")[2],
            }
            found[worker] = {name: str(value) for name, value in values.items()}
    return found


def master_variables(hosts: Sequence[HostInfo]) -> dict[str, str]:
    """Return where torch.distributed finds rank 0, whose host is the first of `hosts`."""
    master, address = hosts[0], hosts[0].address
    if master.identity == own_identity():  # Then the others know which address reaches it.
        others = (host.driver_address for host in hosts if host.identity != master.identity)
        address = next(others, address)
    # These replace inherited ones, which may be another job's.
    return {"MASTER_ADDR": address, "MASTER_PORT": str(master.spare_port)}


def worker_environment(given: Mapping[str, str], threads: int) -> dict[str, str]:
    """On the worker's host: return this process's environment, then `given`, then the defaults."""
    own = {**os.environ, **given}
    if WORKER not in given:  # A worker of an elastic job may start a job of its own.
        own.pop(WORKER, None)
    # Python holds back what it writes to a pipe, and loses it if the rank is killed.
    own.setdefault("PYTHONUNBUFFERED", "1")
    # MKL and OpenBLAS fall back on OpenMP's count, so setting theirs would override the user's.
    if not own.get("OMP_NUM_THREADS"):
        own.update({name: str(threads) for name in _THREAD_COUNTS if not own.get(name)})
    return own


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@contextmanager
def overridden(given: Mapping[str, str]) -> Iterator[None]:
    """Give a cluster manager's process these variables, and put its own back afterwards."""
    before = {name: os.environ.get(name) for name in given}
    try:
        os.environ.update(given)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
