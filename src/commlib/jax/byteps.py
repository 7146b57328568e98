"""BytePS's `push_pull` for pytrees, and the step of its asynchronous mode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax.numpy as jnp

from commlib.jax import calls, trees
from commlib.jax.calls import Array
from commlib.jax.compression import Compression
from commlib.jax.ordering import finish_queued
from commlib.jax.primitive import bind
from commlib.jax.trees import PyTree
from commlib.training.device_ops import Shape
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.push_pull import PushPull
from commlib.training.rejection import rejects_on_failure
from commlib.training.servers.weights import SharedWeights


@rejects_on_failure("allreduce", catch_up=finish_queued)
def push_pull(
    tree: PyTree,
    average: bool = True,
    name: str | None = None,
    priority: int = 0,
    compression: Any = Compression.none,
    process_set: ProcessSet = global_process_set,
) -> PyTree:
    """Average or sum a tree over the ranks, through the parameter servers if there are any.

    Args:
        tree: This rank's pytree of arrays.
        average: True for the average, and False for the sum.
        name: Matches the call across ranks. A lossy compressor needs one, for its residuals.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        compression: Any `Compression`. Unless it is lossy, one from `declare` replaces it.
        process_set: The ranks that take part.

    Returns:
        A tree of the results.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out. Under
            `jit` it arrives as a `jax.errors.JaxRuntimeError`.
    """
    call = PushPull(name, average, priority, compression, process_set)
    return trees.compressed_allreduce(
        tree, call.compression, call.key, call.op, name, process_set, call.priority
    )


def add_step(shared: SharedWeights, before: Sequence[Array], after: Sequence[Array]) -> list[Array]:
    """`shared.step` for arrays, which may be traced."""
    site = calls.CallSite.of(None, (), global_process_set)
    pairs = [jnp.stack([x, y.astype(x.dtype)]) for x, y in zip(before, after, strict=True)]
    return bind(_AddStep(site, shared), pairs) if pairs else []


@dataclass(frozen=True)
class _AddStep(calls.Call):
    """Each input is a stack of two: a weight before the step, and after it."""

    shared: SharedWeights

    def run(self, arrays: calls.Arrays, executor: calls.Executor) -> calls.Arrays:
        return self.shared.step([x[0] for x in arrays], [x[1] for x in arrays])

    def is_plain(self, dtypes: Sequence[str]) -> bool:
        return False

    def shapes(self, shapes: Sequence[Shape]) -> Sequence[Shape]:
        return [shape[1:] for shape in shapes]

    def batched(self) -> Self:
        raise NotImplementedError(
            "an asynchronous step changes the servers, so it cannot be mapped"
        )

    def linear(self, indices: Sequence[int]) -> Self:
        raise NotImplementedError("an asynchronous step has no derivative")

    def transposed(self, shapes: Sequence[Shape]) -> calls.Call:
        return self.linear(())
