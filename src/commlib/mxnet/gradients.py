"""Averaging a step's gradients, while MXNet's engine is still computing some of them."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from commlib.mxnet.arrays import Array, HostViews
from commlib.mxnet.compression import Compression
from commlib.training import collectives, lossy
from commlib.training.compression import LossyCompressor
from commlib.training.device_ops import numpy_dtype
from commlib.training.process_sets import ProcessSet
from commlib.training.reduction import ReduceOp


@dataclass(frozen=True)
class Averager:
    predivide: float
    num_groups: int
    process_set: ProcessSet
    compression: Any = Compression.none

    def __post_init__(self) -> None:
        if not 0 < self.predivide < math.inf:
            raise ValueError(f"gradient_predivide_factor must be positive, not {self.predivide!r}")
        if operator.index(self.num_groups) < 0:
            raise ValueError(f"num_groups must not be negative, but is {self.num_groups}")
        lossy.check(self.compression, ReduceOp.Average)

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
        compression = self.compression
        allreduce: Callable[..., Any] = collectives.allreduce
        if isinstance(compression, LossyCompressor):
            keys = [f"{compression.label(self)}/{each}" for each in names]
            allreduce = functools.partial(lossy.allreduce, compressor=compression, keys=keys)
            compression = Compression.none
        with collectives.rejecting_on_failure("allreduce", name, self.process_set):
            compressed = [compression.compress(gradient) for _, gradient in gradients]
            views = HostViews([tensor for tensor, _ in compressed], writable=True, names=names)
        sent = views.arrays
        if compression is Compression.bf16:
            narrow = numpy_dtype("bfloat16")
            sent = [x.astype(narrow) if x.dtype in ("float32", "float64") else x for x in sent]
        operation = allreduce(
            sent,
            outs=sent,
            name=name,
            names=names,
            prescale=1 / self.predivide,
            postscale=self.predivide,
            process_set=self.process_set,
        ).in_background()

        def finish() -> None:
            for view, result in zip(views.arrays, operation.wait(), strict=True):
                if result.dtype != view.dtype:
                    view[...] = result
            views.write_back()
            for (_, gradient), (tensor, context) in zip(gradients, compressed, strict=True):
                if (mean := compression.decompress(tensor, context)) is not gradient:
                    mean.copyto(gradient)

        return finish
