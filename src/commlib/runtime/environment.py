"""The variables that ranks start with."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

from commlib.rendezvous.variables import WORKER
from commlib.runtime.layout import Share

SECRET = "COMMLIB_SECRET"

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# What Python needs in order to start and to find commlib.
_INTERPRETER = (
    "PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONNOUSERSITE", "PYTHONUSERBASE",
)  # fmt: skip
_FORWARDED = (
    *_INTERPRETER, *_THREAD_COUNTS, "COMMLIB_*", "NCCL_*", "UCX_*", "HOROVOD_*", "BYTEPS_*",
    "PYTHON*", "CONDA_*", "VIRTUAL_ENV", "LANG", "LC_*",
)  # fmt: skip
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


def places(layout: Sequence[Share]) -> dict[int, dict[str, str]]:
    """Return the variables that tell each rank its place, as torchrun and Horovod name them."""
    size = layout[-1].ranks.stop
    # Horovod's cross communicator joins the ranks that have the same local rank.
    columns: dict[int, list[int]] = {}
    for share in layout:
        for local, rank in enumerate(share.ranks):
            columns.setdefault(local, []).append(rank)
    found = {}
    for group, share in enumerate(layout):
        for local, rank in enumerate(share.ranks):
            place = {
                "RANK": rank,
                "WORLD_SIZE": size,
                "LOCAL_RANK": local,
                "LOCAL_WORLD_SIZE": len(share.ranks),
                "GROUP_RANK": group,
                "GROUP_WORLD_SIZE": len(layout),
                "HOROVOD_RANK": rank,
                "HOROVOD_SIZE": size,
                "HOROVOD_LOCAL_RANK": local,
                "HOROVOD_LOCAL_SIZE": len(share.ranks),
                "HOROVOD_CROSS_RANK": columns[local].index(rank),
                "HOROVOD_CROSS_SIZE": len(columns[local]),
                "HOROVOD_HOSTNAME": share.host.rpartition("@")[2],
            }
            found[rank] = {name: str(value) for name, value in place.items()}
    return found


def rank_environment(given: Mapping[str, str], threads: int) -> dict[str, str]:
    """On the rank's host: return this process's environment, then `given`, then the defaults."""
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
def lent(given: Mapping[str, str]) -> Iterator[None]:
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
