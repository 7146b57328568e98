"""Giving all survivors the state of the one that had come furthest."""

import gc
from collections import Counter
from typing import NamedTuple

from torch.optim import Optimizer

from commlib._util.text import name_ranks
from commlib.communicator import Communicator
from commlib.errors import MismatchError
from commlib.torch_distributed.recovery import transfer
from commlib.torch_distributed.recovery.progress import Position
from commlib.torch_distributed.recovery.replica import Part, Replica


class _Report(NamedTuple):
    arguments: object
    position: Position
    checksums: list[int]


class Synchronizer:
    """A rank takes the source's state and position at once, so `run` can be tried again."""

    def __init__(self, replica: Replica, position: Position) -> None:
        self._replica, self._position = replica, position

    def run(self, comm: Communicator) -> int | None:
        """Return the step to go on from."""
        replica = self._replica
        replica.drop_gradients()
        arguments = replica.description(), self._position.step is None
        mine = _Report(arguments, self._position, transfer.checksums(replica.weights))
        reports: list[_Report] = comm.allgather_object(mine)
        first = reports[0]
        if odd := [rank for rank, each in enumerate(reports) if each.arguments != first.arguments]:
            raise MismatchError(
                f"{name_ranks(odd)} passed other arguments to shrink than rank 0: all must pass "
                "the same models in the same order, and either all or none a step"
            )
        source = max(range(comm.size), key=lambda rank: reports[rank].position.order())
        position = reports[source].position

        parts, has_optimizer = replica.parts_to_copy_always(), bool(position.optimizer_steps)
        # As a rule, all have stopped at the same point.
        is_level = all(
            position.is_level_with(each.position) and each.checksums == first.checksums
            for each in reports
        )
        if replica.weights and not (is_level and has_optimizer):
            others, optimizers = self._find_other_parts(comm)
            parts, has_optimizer = parts + others, bool(optimizers)
        contents = transfer.broadcast(comm, lambda: [part.read() for part in parts], source)
        if comm.rank != source:
            for part, content in zip(parts, contents, strict=True):
                part.write(content)
        self._position = position
        if position.step is None and has_optimizer:
            return max(position.optimizer_steps, default=0)
        return position.step

    def _find_other_parts(self, comm: Communicator) -> tuple[list[Part], list[Optimizer]]:
        for is_last_try in (False, True):
            if is_last_try:  # Some ranks may have found objects that the program has dropped.
                gc.collect()
            parts, optimizers = self._replica.other_parts()
            if not (problem := _problem_with(comm.allgather_object([p.name for p in parts]))):
                return parts, optimizers
            del parts, optimizers
        raise MismatchError(problem)


def _problem_with(names: list[list[str]]) -> str:
    for rank, theirs in enumerate(names):
        if unmatched := sorted(set(theirs) ^ set(names[0])):
            return (
                f"only one of ranks 0 and {rank} has a {unmatched[0]}, so shrink cannot make their "
                "states the same. An optimizer that is sharded has lost the failed rank's part."
            )
        name, count = Counter(theirs).most_common(1)[0]
        if count > 1:
            return (
                f"rank {rank} has more than one {name}, which shrink cannot tell apart: pass them "
                "as arguments, in the same order on all ranks"
            )
    return ""
