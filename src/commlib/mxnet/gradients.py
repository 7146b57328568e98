"""Averaging a step's gradients, while MXNet's engine is still computing some of them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from commlib._util import checks
from commlib.mxnet.arrays import Array
from commlib.mxnet.compression import CompressedViews, Compression
from commlib.training import collectives, lossy, optimizer_checks
from commlib.training.compression import LossyCompressor
from commlib.training.process_sets import ProcessSet
from commlib.training.reduction import ReduceOp


@dataclass(frozen=True)
class Averager:
    predivide: float
    num_groups: int
    process_set: ProcessSet
    compression: Any = Compression.none

    def __post_init__(self) -> None:
        optimizer_checks.reduction(ReduceOp.Average, self.compression, self.predivide)
        checks.integer("num_groups", self.num_groups, 0)

    def average(
        self, name: str, gradients: Sequence[tuple[str, Array]], default_groups: int
    ) -> None:
        """Replace each gradient with its mean. A rank outside the process set keeps its own."""
        if self.process_set.included() is False:
            return
        # A lossy compressor's momentum must act on a single rank too.
        if self.process_set.negotiator().size == 1 and not isinstance(
            self.compression, LossyCompressor
        ):
            return
        # By count and not by size, so that ranks whose shapes differ still match, and get an error.
        groups = min(self.num_groups, len(gradients)) or default_groups
        ends = [len(gradients) * number // groups for number in range(groups + 1)]
        # Even after an error, nothing may still be writing to an array without MXNet's knowledge.
        with ExitStack() as in_flight:
            for number in reversed(range(groups)):  # the order of the backward pass
                label = f"{name}, group {number}" if groups > 1 else name
                in_flight.callback(self._start(label, gradients[ends[number] : ends[number + 1]]))

    def _start(self, name: str, gradients: Sequence[tuple[str, Array]]) -> Callable[[], None]:
        """Begin to average one group, and return the function that finishes it."""
        names = [label for label, _ in gradients]
        cast, keys = self.compression, []
        if isinstance(self.compression, LossyCompressor):
            label = self.compression.label(self)
            cast, keys = Compression.none, [f"{label}/{each}" for each in names]
        with collectives.rejecting_on_failure("allreduce", name, self.process_set):
            views = CompressedViews(cast, [gradient for _, gradient in gradients], names)
        operation = lossy.allreduce_for(self.compression, keys)(
            views.arrays,
            outs=views.arrays,
            name=name,
            names=names,
            prescale=1 / self.predivide,
            postscale=self.predivide,
            process_set=self.process_set,
        ).in_background()

        def finish() -> None:
            operation.wait()
            views.write_back()

        return finish
