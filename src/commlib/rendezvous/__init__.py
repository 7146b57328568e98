"""Finding the other ranks of a job. docs/launcher.md and docs/clusters.md describe it."""

from commlib.rendezvous import schedulers, variables
from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.mpi import from_mpi
from commlib.rendezvous.single import SingleRank
from commlib.rendezvous.sources import SOURCES
from commlib.rendezvous.store import from_store
from commlib.settings import Settings

__all__ = ["Rendezvous", "from_mpi", "from_store", "is_one_of_several", "join"]


def join(settings: Settings) -> Rendezvous:
    """Wait until every rank of this process's job has called it. Alone, return at once."""
    for source in SOURCES:
        if (rendezvous := source(settings)) is not None:
            return rendezvous
    return SingleRank()


def is_one_of_several() -> bool:
    """Tell from its variables whether this process would have peers."""
    several = variables.text("WORLD_SIZE") not in (None, "1") or variables.worker() is not None
    return several or schedulers.started_several()
