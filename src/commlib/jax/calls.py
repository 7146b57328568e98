"""Each collective as JAX has to know it: its shapes, its transpose, and what it runs.

A transpose is the true one, of the linear map from all ranks' inputs to all ranks' results.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from commlib.training import integer_mean, lossy
from commlib.training.compression import LossyCompressor
from commlib.training.device_ops import Shape
from commlib.training.process_sets import ProcessSet
from commlib.training.reduction import ReduceOp
from commlib.training.replicas import ReplicaCheck

Array = Any
Arrays = list[Array]


@dataclass(frozen=True)
class CallSite:
    """What all calls have. JAX caches by it, so it holds the rank and size that shapes need."""

    name: str | None
    leaves: tuple[str, ...]  # the path of each in its tree
    process_set: ProcessSet
    rank: int
    size: int
    has_servers: bool = False
    has_backend: bool = False

    @classmethod
    def of(cls, name: str | None, leaves: tuple[str, ...], process_set: ProcessSet) -> Self:
        negotiator = process_set.negotiator()
        routes = negotiator.servers is not None, negotiator.comm.backend != "auto"
        return cls(name, leaves, process_set, negotiator.rank, negotiator.size, *routes)

    @property
    def keywords(self) -> dict[str, Any]:
        return {"name": self.name, "process_set": self.process_set}

    def leaf(self, index: int) -> str:
        return f"{self.name or 'tree'}{self.leaves[index]}"

    def share_of(self, rows: int) -> int:
        """Return how many of these rows a reducescatter gives to this rank."""
        return rows // self.size + (self.rank < rows % self.size)


@dataclass(frozen=True)
class ReduceOptions:
    op: ReduceOp = ReduceOp.Sum
    prescale: float = 1.0
    postscale: float = 1.0
    priority: int = 0


class Executor(Protocol):
    """Runs the training engine's operations, or adds them to a compiled function."""

    def allreduce(
        self,
        site: CallSite,
        arrays: Arrays,
        options: ReduceOptions,
        check: ReplicaCheck | None = None,
    ) -> Arrays:
        """With a `check` it counts a step, and has one more result: whether to compare."""

    def reducescatter(self, site: CallSite, arrays: Arrays, options: ReduceOptions) -> Arrays: ...

    def allgather(
        self, site: CallSite, arrays: Arrays, rows: Sequence[int], is_even: bool = False
    ) -> Arrays:
        """`rows` are those of each result. Only a call that is not `traced` may leave them out.

        With `is_even`, it is a mismatch if the ranks' arrays differ in their rows.
        """

    def broadcast(self, site: CallSite, arrays: Arrays, root: int) -> Arrays: ...

    def alltoall(self, site: CallSite, array: Array, splits: Sequence[int] | None) -> Arrays:
        """With `splits`, the result is followed by the number of rows from each rank."""

    def zeros_like(self, array: Array) -> Array: ...


@dataclass(frozen=True)
class Call(ABC):
    site: CallSite

    @abstractmethod
    def run(self, arrays: Arrays, executor: Executor) -> Arrays:
        """Communicate. The results are new arrays."""

    def is_plain(self, dtypes: Sequence[str]) -> bool:
        """Return whether the core alone can run it. If not, `run` gets NumPy arrays."""
        return not self.site.has_backend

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

    def is_plain(self, dtypes: Sequence[str]) -> bool:
        op, factors = self.options.op, (self.options.prescale, self.options.postscale)
        # These take 64 bits, which JAX usually lacks.
        is_widened = op == ReduceOp.Average or factors != (1, 1)
        if op == ReduceOp.Adasum or (is_widened and any(map(integer_mean.is_integer, dtypes))):
            return False
        return super().is_plain(dtypes)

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
    def run(self, arrays: Arrays, executor: Executor) -> Arrays:
        return executor.allreduce(self.site, arrays, self.options)

    def is_plain(self, dtypes: Sequence[str]) -> bool:
        return super().is_plain(dtypes) and not self.site.has_servers

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return self


@dataclass(frozen=True)
class LossyAllreduce(_ReduceCall):
    """The residuals are on the host. The ordered effect keeps their updates in order."""

    compressor: LossyCompressor
    label: str

    def run(self, arrays: Arrays, executor: Executor) -> Arrays:
        names = self.site.leaves
        keys = [f"{self.label}/{name}" for name in names]
        options = {**vars(self.options), **self.site.keywords}
        return lossy.allreduce(
            arrays, compressor=self.compressor, keys=keys, names=names, **options
        ).wait()

    def is_plain(self, dtypes: Sequence[str]) -> bool:
        return False

    def batched(self) -> Self:
        raise NotImplementedError(f"{self.compressor} has state, so it cannot be used under vmap")

    def linear(self, indices: Sequence[int]) -> Self:
        raise NotImplementedError(f"{self.compressor} has no derivative")

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return self.linear(())


@dataclass(frozen=True)
class Reducescatter(_ReduceCall):
    def run(self, arrays: Arrays, executor: Executor) -> Arrays:
        return executor.reducescatter(self.site, arrays, self.options)

    def shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        return [(self.site.share_of(rows), *rest) for rows, *rest in shapes]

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

    def run(self, arrays: Arrays, executor: Executor) -> Arrays:
        if self.factor != 1:
            arrays = [(x * self.factor).astype(x.dtype, copy=False) for x in arrays]
        return executor.allgather(self.site, arrays, [shape[0] for shape in self.full_shapes])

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

    def run(self, arrays: Arrays, executor: Executor) -> Arrays:
        rows = [len(x) * self.site.size for x in arrays] if self.is_even else []
        return executor.allgather(self.site, arrays, rows, self.is_even)

    def shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        return [(rows * self.site.size, *rest) for rows, *rest in shapes]

    def traced(self) -> Self:
        return replace(self, is_even=True)

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return Reducescatter(self.site, ReduceOptions())


@dataclass(frozen=True)
class Broadcast(Call):
    root: int

    def run(self, arrays: Arrays, executor: Executor) -> Arrays:
        return executor.broadcast(self.site, arrays, self.root)

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return _SumToRoot(self.site, self.root)


@dataclass(frozen=True)
class _SumToRoot(Call):
    """The transpose of a broadcast. The other ranks get zeros."""

    root: int

    def run(self, arrays: Arrays, executor: Executor) -> Arrays:
        sums = executor.allreduce(self.site, arrays, ReduceOptions())
        is_root = self.site.process_set.index(self.root, "root_rank") == self.site.rank
        return sums if is_root else [executor.zeros_like(x) for x in sums]

    def is_plain(self, dtypes: Sequence[str]) -> bool:
        return Allreduce(self.site, ReduceOptions()).is_plain(dtypes)

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return Broadcast(self.site, self.root)


@dataclass(frozen=True)
class Alltoall(Call):
    def run(self, arrays: Arrays, executor: Executor) -> Arrays:
        size = self.site.size
        # Ranks may differ only on the first axis, so one in front has the engine check the rows.
        stacks = [x.reshape(size, len(x) // size, *x.shape[1:]) for x in arrays]
        return [_merge_rows(each[0]) for each in _exchange(executor, self.site, stacks, None)]

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return self


@dataclass(frozen=True)
class UnevenAlltoall(Call):
    """It has one more result than inputs: the number of rows from each rank."""

    splits: tuple[int, ...]

    def run(self, arrays: Arrays, executor: Executor) -> Arrays:
        pairs = _exchange(executor, self.site, arrays, self.splits)
        return [*(result for result, _ in pairs), pairs[0][1]]

    def traced(self) -> Self:
        raise TypeError(
            "alltoall with splits cannot be traced, because the other ranks decide its result's "
            "shape: call it outside jit, grad and vmap, or pad the parts to one size"
        )

    def transposed(self, shapes: Sequence[Shape]) -> Call:
        return self.traced()


def _exchange(
    executor: Executor, site: CallSite, arrays: Arrays, splits: Sequence[int] | None
) -> list[Arrays]:
    """An alltoall is an operation for each leaf."""
    sites = (replace(site, name=site.name and site.leaf(i), leaves=()) for i in range(len(arrays)))
    return [executor.alltoall(each, x, splits) for each, x in zip(sites, arrays, strict=True)]


def _merge_rows(stack: Array) -> Array:
    return stack.reshape(stack.shape[0] * stack.shape[1], *stack.shape[2:])
