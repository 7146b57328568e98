"""The job's process sets by their ids. They survive an elastic reset."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from commlib.communicator import Communicator
from commlib.errors import CommError
from commlib.training.negotiator import Negotiator
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.signatures import Signature


class ProcessSetTable(dict[int, ProcessSet]):
    def __init__(self, negotiator_for: Callable[[Communicator], Negotiator]) -> None:
        super().__init__({0: global_process_set})
        # True on a new rank before `elastic.run`. The other ranks added their sets long ago.
        self.is_before_run = False
        self._negotiator_for = negotiator_for
        # A training function that is called again after a reset may add these again.
        self._from_before_reset: list[ProcessSet] = []

    def negotiators(self) -> list[tuple[Sequence[int], Negotiator]]:
        return [(s.ranks or (), s._negotiator) for s in list(self.values()) if s._negotiator]

    def add(self, process_set: ProcessSet) -> None:
        """Collective over the job."""
        if process_set.process_set_id is not None and process_set not in self._from_before_reset:
            raise ValueError(f"{process_set} has been added already")
        if process_set.mpi_comm is not None:
            process_set.declared = _world_ranks(process_set.mpi_comm)
        ranks = process_set.declared
        previous = next((each for each in self._from_before_reset if each.declared == ranks), None)

        def split(comm: Communicator) -> Negotiator | None:
            # Checked once the ranks agree, so that all of them raise.
            if previous is None:
                self._check(ranks, comm.size)
            return self._split(comm, ranks)

        negotiator = (
            _placeholder(ranks) if self.is_before_run else _agree("add_process_set", ranks, split)
        )
        number = previous and self._drop(previous)
        self._attach(
            number or next(n for n in itertools.count() if n not in self), process_set, negotiator
        )

    def remove(self, process_set: ProcessSet) -> bool:
        """Collective over the job."""
        if not process_set.process_set_id:
            return False
        if not self.is_before_run:
            _agree("remove_process_set", process_set.declared, lambda _: None)
        self._drop(process_set)
        return True

    def declared(self) -> dict[int, list[int]]:
        return {number: each.declared for number, each in self.items() if number}

    def close_subsets(self, error: CommError) -> None:
        for each in self.values():
            if each is not global_process_set:
                with suppress(CommError):  # of results on a GPU, which a reset discards anyway
                    _close(each, error)

    def rebuild(self, comm: Communicator, declared: Mapping[int, list[int]]) -> None:
        """Recreate the sets that another rank has `declared`, with the ranks that exist now."""
        self.close_subsets(CommError("the ranks have changed"))
        for number in self.declared().keys() - declared.keys():
            self.pop(number)._attach(None, None)
        for number, ranks in declared.items():
            process_set = self.get(number) or ProcessSet(ranks)
            process_set.declared = ranks
            self._attach(number, process_set, self._split(comm, ranks))
        self._from_before_reset = [self[number] for number in declared]

    def _split(self, comm: Communicator, ranks: list[int]) -> Negotiator | None:
        part = comm.split(0 if comm.rank in ranks else None)
        return None if part is None else self._negotiator_for(part)

    def _attach(self, number: int, process_set: ProcessSet, negotiator: Negotiator | None) -> None:
        size = global_process_set.negotiator().size
        process_set.ranks = [rank for rank in process_set.declared if rank < size]
        process_set._attach(number, negotiator)
        self[number] = process_set

    def _drop(self, process_set: ProcessSet) -> int:
        number = process_set.process_set_id or 0
        _close(process_set, CommError("the process set was removed"))
        self._from_before_reset = [
            each for each in self._from_before_reset if each is not process_set
        ]
        self.pop(number)._attach(None, None)
        return number

    def _check(self, ranks: list[int], size: int) -> None:
        if not ranks or ranks[0] < 0 or ranks[-1] >= size:
            raise ValueError(f"a process set needs ranks from 0 to {size - 1}, not {ranks}")
        if max(Counter(ranks).values()) > 1:
            raise ValueError(f"a process set cannot hold a rank twice: {ranks}")
        if any(
            each.ranks == ranks and each not in self._from_before_reset for each in self.values()
        ):
            raise ValueError(f"there already is a process set of the ranks {ranks}")


def _agree(kind: str, ranks: list[int], body: Callable[[Communicator], Any]) -> Any:
    world = global_process_set.negotiator()
    key = world.next_key("change of process sets")
    return world.submit(Signature(key, 0, kind, "cpu", (("ranks", tuple(ranks)),), ()), body).wait()


def _placeholder(ranks: list[int]) -> Negotiator | None:
    """Return a copy of the job's halted negotiator, with the set's rank and size."""
    negotiator = copy.copy(global_process_set.negotiator())
    if negotiator.rank not in ranks:
        return None
    negotiator.rank, negotiator.size = (
        ranks.index(negotiator.rank),
        sum(r < negotiator.size for r in ranks),
    )
    return negotiator


def _close(process_set: ProcessSet, error: CommError) -> None:
    negotiator = process_set._negotiator
    if negotiator and negotiator.comm is not global_process_set.negotiator().comm:
        negotiator.close(error)


def _world_ranks(mpi_comm: Any) -> list[int]:
    from mpi4py import MPI

    group = mpi_comm.Get_group()
    return sorted(
        MPI.Group.Translate_ranks(group, list(range(group.size)), MPI.COMM_WORLD.Get_group())
    )
