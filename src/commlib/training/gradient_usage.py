"""The end of a step: finding which gradients exist on any rank, and how many ranks are active.

It is one allreduce, so a rank that has joined takes part and contributes zeros.
"""

import hashlib
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from commlib.errors import MismatchError
from commlib.training import collectives
from commlib.training.buckets import LARGEST_BUCKET, Gradient
from commlib.training.negotiator import POSTPONABLE
from commlib.training.process_sets import ProcessSet
from commlib.training.reduction import ReduceOp


class RankFlags(NamedTuple):
    """One rank's flags, each 0 or 1. In a `UsageSummary`, their sums over the ranks."""

    present: int = 1  # it has not called `join`
    has_new_gradients: int = 1  # it has gradients that are not reduced yet
    has_stepped: int = 0  # its optimizer has stepped since the last exchange
    is_closing: int = 0  # it will have no more backward passes in this step
    could_add: int = 0  # some gradient has not had its last pass
    has_changed: int = 0  # the program has changed gradients that were not final
    has_discarded_step: int = 0  # it dropped its gradients before their step had ended


class UsageSummary(NamedTuple):
    active_fraction: float  # the fraction of the ranks that have not joined
    ranks: RankFlags
    # The bucket size. Autotuning changes it on another thread, so it is averaged over the ranks.
    threshold: int
    # The gradients that some rank has, in their mean order of arrival, each with its number of
    # sparse axes, which is 0 if any rank's is dense.
    used: dict[Gradient, int]
    is_complete: bool  # no rank could still add to one of those gradients


class GradientUsage:
    """Tells all ranks which of a fixed list of gradients each of them has."""

    def __init__(self, name: str, gradients: Sequence[Gradient], process_set: ProcessSet) -> None:
        self._name, self._process_set = f"{name}: parameters", process_set
        self.gradients = gradients
        self._specs = [
            (each.name + " on a GPU" * (each.device_ops.device != "cpu"), each.dtype, each.shape)
            for each in gradients
        ]
        self._digest = hashlib.sha256(repr(self._specs).encode()).hexdigest()[:16]
        self._totals: list[int] = []
        self._usage: tuple[dict[Gradient, int], bool] = {}, True  # read from `_totals`

    def exchange(
        self,
        axes: Sequence[int | None],
        arrivals: Iterable[Gradient],
        incomplete: Container[Gradient],
        flags: RankFlags,
        may_postpone: bool,
    ) -> UsageSummary:
        """`axes` has each gradient's `sparse_axes` on this rank."""
        position = {gradient: at for at, gradient in enumerate(arrivals)}
        threshold = min(self._process_set.negotiator().options.fusion_threshold, LARGEST_BUCKET)
        numbers = [*flags, threshold]
        for gradient, count in zip(self.gradients, axes, strict=True):
            if count is None:
                numbers += 0, 0, 0, 0, gradient in incomplete
            else:
                numbers += 1, count == 0, count, position.get(gradient, 0), gradient in incomplete
        sums = self._sum(numbers, POSTPONABLE if may_postpone else 0)
        ranks, (thresholds, *totals) = RankFlags(*sums[: len(flags)]), sums[len(flags) :]

        if totals != self._totals:  # which are the same in most steps
            self._totals, self._usage = totals, self._read(totals)
        active_fraction = ranks.present / self._process_set.negotiator().size
        return UsageSummary(active_fraction, ranks, thresholds // ranks.present, *self._usage)

    def _read(self, totals: list[int]) -> tuple[dict[Gradient, int], bool]:
        found, is_complete = [], True
        for index, gradient in enumerate(self.gradients):
            users, dense, sparse_axes, positions, lacking = totals[5 * index : 5 * index + 5]
            if users:
                is_complete &= not lacking
                # A backward pass tends to reach the parameters in reverse, which breaks the ties.
                order = positions / users, -index
                found.append((order, gradient, 0 if dense else sparse_axes // users))
        return {gradient: count for _, gradient, count in sorted(found)}, is_complete

    def _sum(self, numbers: list[int], priority: int) -> list[int]:
        try:
            (totals,) = collectives.allreduce(
                [np.array(numbers, np.int64)],
                name=self._name,
                names=[self._digest],
                op=ReduceOp.Sum,
                priority=priority,
                process_set=self._process_set,
            ).wait()
        except MismatchError:
            # Only now do the ranks exchange the full list, for an error that names the parameter.
            try:
                collectives.agree(self._name, self._specs, self._process_set).wait()
            except MismatchError as error:
                raise error from None
            raise
        result: list[int] = totals.tolist()
        return result
