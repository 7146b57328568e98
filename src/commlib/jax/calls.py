"""Each collective as JAX has to know it: its shapes, its transpose, and how it runs on the host.

A transpose is the true one, of the linear map from all ranks' inputs to all ranks' results.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from commlib.training import collectives, lossy
from commlib.training.compression import LossyCompressor
from commlib.training.device_ops import Shape
from commlib.training.process_sets import ProcessSet
from commlib.training.reduction import ReduceOp

Arrays = list[NDArray[Any]]


@dataclass(frozen=True)
class CallSite:
    """What all calls have. JAX caches by it, so it holds the rank and size that shapes need."""

    name: str | None
    leaves: tuple[str, ...]  # the path of each in its tree
    process_set: ProcessSet
    rank: int
    size: int

    @property
    def keywords(self) -> dict[str, Any]:
        return {"name": self.name, "process_set": self.process_set}

    def leaf(self, index: int) -> str:
        return f"{self.name or 'tree'}{self.leaves[index]}"


@dataclass(frozen=True)
class ReduceOptions:
    op: ReduceOp = ReduceOp.Sum
    prescale: float = 1.0
    postscale: float = 1.0
    priority: int = 0


@dataclass(frozen=True)
class Call(ABC):
    site: CallSite

    @abstractmethod
    def run(self, arrays: Arrays) -> Arrays:
        """Communicate. The results are new arrays."""

    @abstractmethod
    def transposed(self, shapes: Sequence[Shape]) -> "Call":
        """Return the call that takes the results' cotangents to those of inputs of `shapes`."""

    def shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        """Return the results' shapes, for a call that is `traced`."""
        return shapes

    def traced(self) -> Self:
        """Return the form whose results' shapes follow from this rank's inputs."""
        return self

    def batched(self) -> Self:
        """Return the form for inputs with one more axis, at the end."""
        return self.traced()

    def linear(self, indices: Sequence[int]) -> Self:
        """Return the call that does to the tangents of some inputs what this does to those."""
        leaves = tuple(self.site.leaves[index] for index in indices)
        name = self.site.name and f"{self.site.name}.grad"
        return replace(self.traced(), site=replace(self.site, name=name, leaves=leaves))


@dataclass(frozen=True)
class _ReduceCall(Call):
    options: ReduceOptions

    def batched(self) -> Self:
        if self.options.op == ReduceOp.Adasum:
            raise NotImplementedError("Adasum weighs whole arrays, so it cannot be used under vmap")
        return self

    def linear(self, indices: Sequence[int]) -> Self:
        if self.options.op not in (ReduceOp.Average, ReduceOp.Sum):
            raise NotImplementedError(
                f"{self.site.leaf(indices[0])} is reduced with {self.options.op.name}, which has "
                "no derivative: use Sum or Average, or pass it through jax.lax.stop_gradient"
            )
        return super().linear(indices)


@dataclass(frozen=True)
class Allreduce(_ReduceCall):
    def run(self, arrays: Arrays) -> Arrays:
        return collectives.allreduce(
            arrays, names=self.site.leaves, **vars(self.options), **self.site.keywords
        ).wait()

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return self


@dataclass(frozen=True)
class LossyAllreduce(_ReduceCall):
    """The residuals are on the host. The ordered effect keeps their updates in order."""

    compressor: LossyCompressor
    label: str

    def run(self, arrays: Arrays) -> Arrays:
        names = self.site.leaves
        keys = [f"{self.label}/{name}" for name in names]
        options = {**vars(self.options), **self.site.keywords}
        return lossy.allreduce(
            arrays, compressor=self.compressor, keys=keys, names=names, **options
        ).wait()

    def batched(self) -> Self:
        raise NotImplementedError(f"{self.compressor} has state, so it cannot be used under vmap")

    def linear(self, indices: Sequence[int]) -> Self:
        raise NotImplementedError(f"{self.compressor} has no derivative")

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return self.linear(())


@dataclass(frozen=True)
class Reducescatter(_ReduceCall):
    def run(self, arrays: Arrays) -> Arrays:
        return collectives.reducescatter(arrays, **vars(self.options), **self.site.keywords).wait()

    def shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        rank, size = self.site.rank, self.site.size
        return [(rows // size + (rank < rows % size), *rest) for rows, *rest in shapes]

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        factor = self.options.prescale * self.options.postscale
        if self.options.op == ReduceOp.Average:
            factor /= self.site.size
        return _UnevenAllgather(self.site, tuple(shapes), factor)


@dataclass(frozen=True)
class _UnevenAllgather(Call):
    """The transpose of a reducescatter: an allgather whose rows are uneven, but known."""

    full_shapes: tuple[Shape, ...]
    factor: float

    def run(self, arrays: Arrays) -> Arrays:
        scaled = [(x * self.factor).astype(x.dtype, copy=False) for x in arrays]
        return collectives.allgather(scaled, **self.site.keywords).wait()

    def shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        return [
            (whole[0], *shape[1:]) for whole, shape in zip(self.full_shapes, shapes, strict=True)
        ]

    def linear(self, indices: Sequence[int]) -> Self:
        return replace(
            super().linear(indices), full_shapes=tuple(self.full_shapes[i] for i in indices)
        )

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return Reducescatter(self.site, ReduceOptions(postscale=self.factor))


@dataclass(frozen=True)
class Allgather(Call):
    is_even: bool = False

    def run(self, arrays: Arrays) -> Arrays:
        if not self.is_even:
            return collectives.allgather(arrays, **self.site.keywords).wait()
        # Ranks may differ only on the first axis, so one in front has the engine check the rest.
        stacks = collectives.allgather([x[None] for x in arrays], **self.site.keywords).wait()
        return [_merge_rows(stack) for stack in stacks]

    def shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        return [(rows * self.site.size, *rest) for rows, *rest in shapes]

    def traced(self) -> Self:
        return replace(self, is_even=True)

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return Reducescatter(self.site, ReduceOptions())


@dataclass(frozen=True)
class Broadcast(Call):
    root: int

    def run(self, arrays: Arrays) -> Arrays:
        site = self.site
        return collectives.broadcast(arrays, self.root, names=site.leaves, **site.keywords).wait()

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return _SumToRoot(self.site, self.root)


@dataclass(frozen=True)
class _SumToRoot(Call):
    """The transpose of a broadcast. The other ranks get zeros."""

    root: int

    def run(self, arrays: Arrays) -> Arrays:
        sums = Allreduce(self.site, ReduceOptions()).run(arrays)
        is_root = self.site.process_set.index(self.root, "root_rank") == self.site.rank
        return sums if is_root else [np.zeros_like(x) for x in sums]

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return Broadcast(self.site, self.root)


@dataclass(frozen=True)
class Alltoall(Call):
    def run(self, arrays: Arrays) -> Arrays:
        size = self.site.size
        # As in Allgather, the new axis has the engine check that all ranks send as many rows.
        stacks = [x.reshape(size, len(x) // size, *x.shape[1:]) for x in arrays]
        return [_merge_rows(_exchange(self.site, i, x, None)[0]) for i, x in enumerate(stacks)]

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return self


@dataclass(frozen=True)
class UnevenAlltoall(Call):
    """It has one more result than inputs: the number of rows from each rank."""

    splits: tuple[int, ...]

    def run(self, arrays: Arrays) -> Arrays:
        pairs = [_exchange(self.site, i, x, self.splits) for i, x in enumerate(arrays)]
        return [*(result for result, _ in pairs), pairs[0][1]]

    def traced(self) -> Self:
        raise TypeError(
            "alltoall with splits cannot be traced, because the other ranks decide its result's "
            "shape: call it outside jit, grad and vmap, or pad the parts to one size"
        )

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return self.traced()


def _exchange(site: CallSite, index: int, x: NDArray[Any], splits: Sequence[int] | None) -> Arrays:
    name = site.name and site.leaf(index)
    return collectives.alltoall(x, splits, name=name, process_set=site.process_set).wait()


def _merge_rows(stack: NDArray[Any]) -> NDArray[Any]:
    return stack.reshape(stack.shape[0] * stack.shape[1], *stack.shape[2:])
