"""Gradient transformations for Optax, which is imported only when one is made."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from commlib.jax import replicas
from commlib.jax._compat import is_tracing
from commlib.jax.byteps import add_step
from commlib.jax.compression import Compression, Narrowing
from commlib.jax.trees import PyTree, compressed_allreduce
from commlib.training import optimizer_checks
from commlib.training.compression import LossyCompressor
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp
from commlib.training.replicas import ReplicaCheck
from commlib.training.requirements import require
from commlib.training.servers import weights

_SMALL_UPDATE = 1024  # elements


def allreduce_gradients(
    op: ReduceOp = ReduceOp.Average,
    *,
    dtype: Any = None,
    compression: Any = Compression.none,
    name: str | None = "gradients",
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Make an Optax transformation that reduces the gradients over the ranks.

    The replica check compares the parameters that `update` is given.

    Args:
        op: The reduction, by default `Average`.
        dtype: A type such as bfloat16, in which wider real gradients are sent.
        compression: Any `Compression`, in place of `dtype`. A lossy one keeps its residuals outside
            the optimizer's state.
        name: The name of the allreduce.
        process_set: The ranks that take part.

    Returns:
        A stateless transformation, for `optax.chain`.

    Raises:
        TypeError, ValueError: An argument is not valid.
        ImportError: Optax is not installed.
    """
    reduce = _reducer(op, _choose_compression(dtype, compression), name, process_set)

    def transform(gradients: PyTree, params: PyTree) -> PyTree:
        gradients, compare = reduce(gradients)
        return gradients if params is None else compare(_named("params", params))

    return _optax().stateless(transform)


def _choose_compression(dtype: Any, compression: Any) -> Any:
    if dtype is not None and compression is not Compression.none:
        raise ValueError("pass dtype or compression, not both")
    return compression if dtype is None else Narrowing(dtype)


def _reducer(
    op: ReduceOp, compression: Any, name: str | None, process_set: ProcessSet
) -> Callable[[PyTree], tuple[PyTree, replicas.Comparer]]:
    op, label = optimizer_checks.reduction(op, compression), ""
    if isinstance(compression, LossyCompressor):
        label, name = compression.label(object()), name or "gradients"

    def reduce(gradients: PyTree) -> PyTree:
        return compressed_allreduce(gradients, compression, label, op, name, process_set)

    own = None if is_tracing() else ReplicaCheck(name or "gradients", process_set)

    def reduce_and_count(gradients: PyTree) -> tuple[PyTree, replicas.Comparer]:
        check = own or _cached_check(
            name or "gradients", process_set, tuple(map(np.shape, jax.tree.leaves(gradients)))
        )
        return replicas.count_step(check, lambda: reduce(gradients))

    return reduce_and_count


@functools.cache
def _cached_check(name: str, process_set: ProcessSet, shapes: object) -> ReplicaCheck:
    """Return a check that outlives an optimizer made in a trace: ranks trace at different steps."""
    return ReplicaCheck(name, process_set)


def _named(root: str, tree: PyTree) -> Iterator[tuple[str, Any]]:
    for path, leaf in jax.tree_util.tree_leaves_with_path(tree):
        yield root + jax.tree_util.keystr(path), leaf


def DistributedOptimizer(
    optimizer: Any,
    op: ReduceOp = ReduceOp.Average,
    *,
    dtype: Any = None,
    compression: Any = Compression.none,
    name: str | None = "gradients",
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Make an Optax optimizer reduce the gradients over the ranks before it uses them.

    Args:
        optimizer: An Optax `GradientTransformation`.
        op: The reduction. `Adasum` combines the updates of the ranks' own optimizers.
        dtype: A type such as bfloat16, in which wider real gradients are sent.
        compression: Any `Compression`, in place of `dtype`. A lossy one keeps its residuals outside
            the optimizer's state.
        name: The name of the allreduce.
        process_set: The ranks that take part.

    Returns:
        A transformation with the state of `optimizer` itself, so that the two can share
        checkpoints.

    Raises:
        TypeError, ValueError: An argument is not valid.
        ImportError: Optax is not installed.
    """
    optax = _optax()
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an Optax GradientTransformation, not {optimizer!r}")
    inner = optax.with_extra_args_support(optimizer)
    compression = _choose_compression(dtype, compression)
    reduce = _reducer(op, compression, name, process_set)
    shared = weights.SharedWeights("weights")

    def update(gradients: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> Any:
        if weights.is_asynchronous(process_set):
            weights.check(compression, op)
            updates, state = inner.update(gradients, state, params, **extra)
            return _asynchronous_updates(shared, params, updates), state
        if op == ReduceOp.Adasum:
            updates, state = inner.update(gradients, state, params, **extra)
            updates, compare = reduce(updates)
            return updates if params is None else compare(_named("params", params)), state
        gradients, compare = reduce(gradients)
        if params is not None:
            return inner.update(compare(_named("params", params)), state, params, **extra)
        updates, state = inner.update(gradients, state, params, **extra)
        # These still show a learning rate that differs. Large ones would cost XLA a copy.
        compare(pair for pair in _named("updates", updates) if np.size(pair[1]) <= _SMALL_UPDATE)
        return updates, state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _asynchronous_updates(shared: weights.SharedWeights, params: PyTree, updates: PyTree) -> PyTree:
    """Add this rank's updates to the servers' weights, and return those that lead to the result."""
    if params is None:
        raise ValueError("the asynchronous mode needs the parameters: update(grads, state, params)")
    before, structure = jax.tree.flatten(params)
    newest = add_step(shared, before, jax.tree.leaves(_optax().apply_updates(params, updates)))
    return structure.unflatten([x - y for x, y in zip(newest, before, strict=True)])


def _optax() -> Any:
    return require("optax", "0.2", conda="optax", pip="optax")
