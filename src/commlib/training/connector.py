"""Getting a communicator of the job's ranks: at `init`, and again when the ranks change."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import commlib
from commlib.communicator import Communicator
from commlib.errors import CommError
from commlib.rendezvous import elastic
from commlib.settings import Settings
from commlib.training.options import EngineOptions


class RankConnector:
    def __init__(self, group: Any, options: EngineOptions) -> None:
        """`group` is None for the whole job, some of its ranks, or an mpi4py communicator."""
        self.driver = elastic.connection()
        # The engine warns of stalls itself, with the tensors' names.
        self._settings: dict[str, Any] = {
            "stall_warning": math.inf,
            # Given here, it also limits receives, which the ranks of a step never idle in.
            "timeout": Settings.load(timeout=options.timeout).timeout,
            "log_level": options.log_level,
        }
        self._ranks: Sequence[int] = ()
        if hasattr(group, "Get_group"):
            self._settings["mpi"] = group
        elif isinstance(group, Sequence):
            self._ranks = group
        elif group is not None:
            raise ValueError(
                f"comm must be a list of ranks or an mpi4py communicator, not {group!r}"
            )
        if self.driver and (self._ranks or "mpi" in self._settings):
            raise ValueError("the ranks of an elastic job change, so init() cannot take a comm")

    def connect_ranks(self) -> Communicator:
        """In an elastic job, this waits for its next generation of ranks."""
        world, ranks = commlib.init(**self._settings), self._ranks
        if self.driver:
            self.driver.watch(world._confirm_death)
        if not ranks:
            return world
        with world:
            inside = world.rank in ranks
            key = ranks.index(world.rank) if inside else 0
            comm = world.split(min(ranks) if inside else None, key)
            if comm is None or comm.size != len(ranks):
                raise ValueError(
                    f"rank {world.rank} passed the ranks {ranks}: each rank of the job must pass a "
                    "list that holds itself, and the same one as the others in that list"
                )
            return comm

    def reconnect(self, comm: Communicator, after_failure: bool) -> Communicator:
        """Close `comm`, and return a communicator of the ranks that go on."""
        if self.driver is None:
            return comm.shrink()
        # The survivors of a failure first try to shrink. Otherwise the launcher picks the ranks.
        with suppress(CommError):
            if after_failure:
                comm = comm.shrink()
                if self.driver.report(comm.members):
                    return comm
        with suppress(CommError):
            comm.close()
        return self.connect_ranks()
