"""Groups of ranks that make collectives of their own."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from commlib.training.negotiator import Negotiator

NOT_INITIALIZED = "commlib has not been initialized: call init() first"

# For a framework whose compiled functions keep the job's numbers as constants. These are called
# when a program asks for a rank or a size, and when the answers may have changed.
on_query: list[Callable[[], None]] = []
on_change: list[Callable[[], None]] = []


def note_query() -> None:
    for callback in on_query:
        callback()


class ProcessSet:
    """A subset of the job's ranks, which can run collectives of its own.

    Pass it to `init` or `add_process_set` before using it.

    Args:
        ranks_or_comm: Ranks of the job, in any order, or an mpi4py communicator.

    Attributes:
        ranks: The sorted ranks. For a communicator, None until the set is added.
        process_set_id: Its number, which is 0 for the global set, or None until it is added.

    Raises:
        ValueError: The argument is neither a list of ranks nor a communicator.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        is_mpi = hasattr(ranks_or_comm, "Get_group")
        self.mpi_comm = ranks_or_comm if is_mpi else None
        self.ranks: list[int] | None = None
        if not is_mpi:
            try:
                self.ranks = sorted(map(operator.index, ranks_or_comm))
            except TypeError:
                raise ValueError(
                    "a ProcessSet needs a list of ranks or an mpi4py communicator, "
                    f"not {ranks_or_comm!r}"
                ) from None
        # In an elastic job, `ranks` has those of these that exist at the moment.
        self.declared = list(self.ranks or ())
        self.process_set_id: int | None = None
        self._negotiator: Negotiator | None = None

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def __deepcopy__(self, _: object) -> "ProcessSet":
        return self  # a model that holds one can still be copied

    def size(self) -> int | None:
        """Return the number of ranks in the set, or None until it is added."""
        note_query()
        return None if self.process_set_id is None else len(self.ranks or ())

    def rank(self) -> int | None:
        """Return this process's rank in the set: -1 outside it, and None until it is added."""
        note_query()
        if self.process_set_id is None:
            return None
        return self._negotiator.rank if self._negotiator else -1

    def included(self) -> bool | None:
        """Return whether this process is in the set, or None until it is added."""
        note_query()
        return None if self.process_set_id is None else self._negotiator is not None

    # The rest is for the engine.

    def _attach(self, number: int | None, negotiator: Negotiator | None) -> None:
        self.process_set_id, self._negotiator = number, negotiator
        if number is not None:
            for callback in on_change:
                callback()

    def negotiator(self) -> Negotiator:
        """Return the engine's negotiator for this set. Adapters use it, and programs need not.

        Raises:
            ValueError: The set has not been added, or this rank is not in it.
        """
        if self._negotiator:
            return self._negotiator
        if self is global_process_set:
            raise ValueError(NOT_INITIALIZED)
        if self.process_set_id is None:
            raise ValueError(f"{self} has not been added: pass it to init() or add_process_set()")
        raise ValueError(f"this rank is not in {self}")

    def index(self, rank: int, name: str) -> int:
        """Return the rank in this set of a rank of the job.

        Args:
            rank: A rank of the job.
            name: What to call that argument in an error.

        Raises:
            ValueError: The rank is not in the set.
        """
        if not self.ranks or rank not in self.ranks:
            raise ValueError(f"{name} must be one of the ranks {self.ranks}, not {rank!r}")
        return self.ranks.index(rank)


global_process_set = ProcessSet([])
