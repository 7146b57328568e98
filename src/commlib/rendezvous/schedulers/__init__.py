"""Jobs that mpirun, srun or the like started. docs/clusters.md describes what users see of it."""

import os
import sys
from typing import Any

from commlib.errors import CommError
from commlib.rendezvous import variables
from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.mpi import from_mpi
from commlib.rendezvous.schedulers import others, pmi, pmix, slurm
from commlib.rendezvous.schedulers.bootstrap import Bootstrap, BootstrapStore
from commlib.rendezvous.single import SingleRank
from commlib.settings import Settings

# The innermost launcher comes first: under Slurm, mpirun starts its daemons with srun, and its
# ranks inherit those daemons' variables. Not SLURM_NTASKS, which a batch script also has.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", slurm.SIZE)
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")

# PMI and PMIx serve a process once, so later calls of `init` use what the first learnt.
_bootstraps: dict[int, Bootstrap] = {}


def from_scheduler(settings: Settings) -> Rendezvous | None:
    """mpirun and srun, unless RANK and WORLD_SIZE say otherwise."""
    if not _started_this_process():
        return None
    return join_tasks(settings)


def is_task(rank: int, size: int) -> bool:
    """Tell whether mpirun or srun started this process as task `rank` of `size`."""
    if variables.text("TORCHELASTIC_RUN_ID"):  # Its ranks only inherit those variables.
        return False
    for rank_name, size_name in zip(_RANKS, _SIZES, strict=True):
        if announced := variables.text(size_name):
            return (variables.text(rank_name), announced) == (str(rank), str(size))
    return False


def join_tasks(settings: Settings) -> Rendezvous:
    """Join all tasks of the mpirun or srun that started this process."""
    size = _announced_size()
    if size == 1:
        return SingleRank()
    if (world := _mpi_world()) is not None and world.size > 1:
        # MPI has the connection to the launcher now, and may speak another version of its protocol.
        return from_mpi(world, settings)
    if os.getpid() not in _bootstraps:
        try:
            store = _store()
        except pmix.Unavailable as error:
            if variables.text("OMPI_COMM_WORLD_SIZE") or not variables.text(slurm.SIZE):
                raise CommError(f"{error}. {others.ADVICE}") from None
            store = None
        if store is None:
            return slurm.join(settings)
        _bootstraps[os.getpid()] = Bootstrap(store, one_host=_on_one_host(store.size))
    return _bootstraps[os.getpid()].join(settings)


def from_other_launcher(settings: Settings) -> Rendezvous | None:
    """A task of a launcher that offers neither PMI nor PMIx. Only MPI can find its peers."""
    if (evidence := others.evidence_of_peers()) is None:
        return None
    if (world := _mpi_world()) is not None and world.size > 1:
        return from_mpi(world, settings)
    raise CommError(
        f"{evidence} started this process as one of several tasks, and commlib cannot find the "
        f"others through it. {others.ADVICE}"
    )


def started_several() -> bool:
    if _started_this_process():
        return _announced_size() != 1
    return variables.text("WORLD_SIZE") is None and others.evidence_of_peers() is not None


def _started_this_process() -> bool:
    """Tell whether a scheduler did, and nothing within it has placed the process since."""
    size, world = _announced_size(), variables.text("WORLD_SIZE")
    if size is None and not (pmi.is_offered() or pmix.is_offered()):
        return False
    # Batch scripts for PyTorch often export WORLD_SIZE, and leave the rank to srun.
    return variables.text("RANK") is None and world in (None, str(size))


def _store() -> BootstrapStore | None:
    """Return the launcher's store, or None for an srun that has none."""
    if variables.text("OMPI_COMM_WORLD_SIZE"):
        return pmix.Client()
    if pmi.is_offered():
        return pmi.Client()
    if pmix.is_offered():
        return pmix.Client()
    if variables.text(slurm.SIZE):
        return None
    raise CommError(
        f"an MPI launcher started this process (PMI_SIZE={variables.text('PMI_SIZE')}), but set "
        f"neither PMI_FD nor PMI_PORT, so commlib cannot find its peers. {others.ADVICE}"
    )


def _announced_size() -> int | None:
    for name in _SIZES:
        if variables.text(name):
            return variables.integer(name, 1)
        if name == "PMI_SIZE" and pmi.is_offered():  # With PMI_PORT only the server knows.
            break
    return None


def _on_one_host(size: int) -> bool:
    for name in _LOCAL_SIZES:
        if variables.text(name):
            return variables.text(name) == str(size)
    return slurm.is_on_one_host()


def _mpi_world() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None
