"""Connecting the workers to their servers, after the workers have connected to each other."""

import math
import os
from contextlib import ExitStack
from dataclasses import replace

from commlib._util.text import name_ranks
from commlib.communicator import Communicator
from commlib.communicator.start import connect
from commlib.rendezvous import Rendezvous, roles, variables
from commlib.settings import Settings
from commlib.training.servers.client import ServerClient
from commlib.training.servers.layout import PIECE, exchange_layout

_MODES = ("COMMLIB_ASYNC", "BYTEPS_ENABLE_ASYNC")
_PIECE = "COMMLIB_SERVER_PIECE"


def find_servers(workers: Communicator, timeout: float, is_narrowed: bool) -> ServerClient | None:
    """Collective over the workers. Return None if the job has no servers."""
    with ExitStack() as on_error:
        on_error.enter_context(workers)  # or a peer that got further would wait for this rank
        client = _connect(workers, timeout, is_narrowed)
        on_error.pop_all()
    return client


def _connect(workers: Communicator, timeout: float, is_narrowed: bool) -> ServerClient | None:
    count, is_asynchronous, piece = _agreed_config(workers)
    if not count:
        if is_asynchronous:
            raise ValueError(
                f"the asynchronous mode ({' or '.join(_MODES)}) keeps the weights on parameter "
                "servers, and this job has none: see commlib run --servers"
            )
        return None
    if is_narrowed:
        raise ValueError("a job with parameter servers cannot be narrowed by init(comm=[...])")
    settings = Settings.load(timeout=timeout)
    rendezvous = roles.as_worker(roles.find(), workers.rank, workers.size, count, settings)
    world = connect_all(rendezvous, settings)
    try:
        layout, _, local_comm = exchange_layout(world, settings.host_id, is_asynchronous, piece)
    except BaseException:
        world.close()
        raise
    return ServerClient(world, layout, local_comm, is_asynchronous, timeout)


def connect_all(rendezvous: Rendezvous, settings: Settings) -> Communicator:
    """With no timeout, since a server may be idle for long. The workers time their own waits."""
    return connect(rendezvous, replace(settings, timeout=math.inf, stall_warning=math.inf))


def _agreed_config(workers: Communicator) -> tuple[int, bool, int]:
    mine: tuple[int, bool, int] | str
    try:
        mode = next((name for name in _MODES if os.environ.get(name)), None)
        piece = variables.integer(_PIECE, 8 << 10, 64 << 20) if variables.text(_PIECE) else PIECE
        mine = roles.server_count(), bool(mode and variables.integer(mode, 0, 1)), piece
    except ValueError as error:
        mine = str(error)
    everyone = workers.allgather_object(mine)
    for rank, theirs in enumerate(everyone):
        if isinstance(theirs, str):
            raise ValueError(f"on rank {rank}, {theirs}")
    if len(set(everyone)) > 1:
        configs = (
            f"{name_ranks(r for r, each in enumerate(everyone) if each == config)}: {config[0]} "
            f"servers, {'a' * config[1]}synchronous, pieces of {config[2]} bytes"
            for config in dict.fromkeys(everyone)
        )
        raise ValueError(f"the ranks disagree on the parameter servers ({'; '.join(configs)})")
    assert not isinstance(mine, str)
    return mine
