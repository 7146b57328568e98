"""The ways in which a job can have been started. Each function joins it, or returns None."""

from collections.abc import Callable

from commlib.rendezvous import exit_report, master, roles, torchrun, variables
from commlib.rendezvous.client import RendezvousClient, ServerKind, closed_on_error
from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.protocol import Hello
from commlib.rendezvous.schedulers import from_other_launcher, from_scheduler
from commlib.rendezvous.secret import how_to_share, job_key
from commlib.rendezvous.server import RendezvousServer
from commlib.rendezvous.single import SingleRank
from commlib.rendezvous.store import from_store
from commlib.settings import Settings

_BY_HAND = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def from_launcher(settings: Settings) -> Rendezvous | None:
    """`commlib run` and `commlib.run`."""
    endpoints = variables.launcher_endpoints()
    if not endpoints:
        return None
    rank, size = variables.rank_and_size()
    if size == 1:
        return SingleRank()
    key = job_key(settings)
    with closed_on_error(RendezvousClient(Hello(rank, size), key, settings)) as client:
        try:
            client.connect(endpoints, ServerKind.LAUNCHER)
        finally:
            exit_report.send_at_exit(rank, client.server or endpoints[0], key)
    return client


def from_torchrun(settings: Settings) -> Rendezvous | None:
    """torchrun, whose own store holds MASTER_PORT unless it says otherwise."""
    if (
        (run_id := variables.text("TORCHELASTIC_RUN_ID")) is None
        or variables.text("TORCHELASTIC_USE_AGENT_STORE") == "False"
        or variables.text("WORLD_SIZE") in (None, "1")
    ):
        return None
    rank, size = variables.rank_and_size()
    store = torchrun.connect(master.endpoints(rank, size, settings), settings)
    return from_store(store, rank, size, settings, run_id)


def from_variables(settings: Settings) -> Rendezvous | None:
    """RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, set by hand."""
    unset = [name for name in _BY_HAND if variables.text(name) is None]
    if len(unset) == len(_BY_HAND):
        return None
    if variables.text("WORLD_SIZE") == "1" and variables.text("RANK") in (None, "0"):
        return SingleRank()
    if unset:
        given = [name for name in _BY_HAND if name not in unset]
        raise ValueError(
            f"the environment has {', '.join(given)} but not {', '.join(unset)}. "
            "Set all four to join a job, or none to run alone."
        )
    rank, size = variables.rank_and_size()
    endpoints = master.endpoints(rank, size, settings)
    key = job_key(settings)
    with closed_on_error(RendezvousClient(Hello(rank, size), key, settings)) as client:
        if rank == 0:
            advice = how_to_share(settings, is_wrong_here=False)
            client.serve(RendezvousServer(master.listen(endpoints, size), key, size, advice))
        else:
            client.connect(endpoints, ServerKind.MASTER)
    return client


SOURCES: tuple[Callable[[Settings], Rendezvous | None], ...] = (
    from_launcher,
    roles.from_dmlc,
    from_scheduler,
    from_torchrun,
    from_variables,
    from_other_launcher,
)
