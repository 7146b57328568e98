"""Collectives over pytrees. A tree is one operation, however many leaves it has."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp

from commlib.jax import calls
from commlib.jax.calls import Array
from commlib.jax.ordering import finish_queued
from commlib.jax.primitive import bind
from commlib.training.casting import Compressed, NoneCompressor
from commlib.training.collectives import choose_op
from commlib.training.compression import LossyCompressor
from commlib.training.compression.codecs import check_real_floats
from commlib.training.device_ops import HOST, check_dtype
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp, Reduction
from commlib.training.rejection import Arguments, rejects_on_failure

PyTree = Any

_rejects_on_failure = functools.partial(rejects_on_failure, catch_up=finish_queued)

Binder = Callable[[calls.Call, Sequence[Array]], list[Array]]
_binder: ContextVar[Binder] = ContextVar("binder", default=bind)


@contextmanager
def using_binder(binder: Binder) -> Iterator[None]:
    """Have the collectives in the block go through `binder`, which can add to them."""
    token = _binder.set(binder)
    try:
        yield
    finally:
        _binder.reset(token)


@_rejects_on_failure("allreduce")
def allreduce(
    tree: PyTree,
    op: ReduceOp = ReduceOp.Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
) -> PyTree:
    """Reduce each leaf of a tree over the ranks.

    Args:
        tree: This rank's pytree of arrays.
        op: The reduction, by default `Average`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        priority: Of the operations that are ready on all ranks, the highest goes first.

    Returns:
        A tree of the reductions.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out. Under
            `jit` it arrives as a `jax.errors.JaxRuntimeError`.
    """
    leaves = _Leaves(tree, name, process_set)
    options = leaves.options(op, prescale_factor, postscale_factor, priority)
    return leaves.apply(calls.Allreduce(leaves.site, options))


@_rejects_on_failure("allreduce")
def compressed_allreduce(
    tree: PyTree,
    compression: Any,
    label: str,
    op: ReduceOp,
    name: str | None,
    process_set: ProcessSet = global_process_set,
    priority: int = 0,
) -> PyTree:
    """`allreduce` with any `compression`. A lossy one knows a leaf by `label` and its path."""
    if isinstance(compression, LossyCompressor):
        leaves = _Leaves(tree, name, process_set)
        for index, array in enumerate(leaves.arrays):
            check_real_floats(leaves.site.leaf(index), array.dtype.name)
        options = leaves.options(op, 1.0, 1.0, priority)
        return leaves.apply(calls.LossyAllreduce(leaves.site, options, compression, label))
    if compression is NoneCompressor:
        return allreduce(tree, op, name, process_set=process_set, priority=priority)
    values, structure = jax.tree.flatten(tree)
    sent = Compressed(compression, [x if _is_float0(x) else jnp.asarray(x) for x in values])
    reduced = allreduce(
        structure.unflatten(sent.tensors), op, name, process_set=process_set, priority=priority
    )
    return structure.unflatten(sent.decompress(jax.tree.leaves(reduced)))


@_rejects_on_failure("reducescatter")
def reducescatter(
    tree: PyTree,
    op: ReduceOp = ReduceOp.Average,
    name: str | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> PyTree:
    """Reduce each leaf of a tree over the ranks, and divide its rows among them.

    Args:
        tree: This rank's pytree of arrays.
        op: The reduction, by default `Average`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.

    Returns:
        A tree of this rank's rows, divided as by `numpy.array_split`.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out. Under
            `jit` it arrives as a `jax.errors.JaxRuntimeError`.
    """
    leaves = _Leaves(tree, name, process_set)
    options = leaves.options(op, prescale_factor, postscale_factor)
    if options.op == ReduceOp.Adasum:
        raise ValueError("reducescatter cannot use Adasum")
    leaves.require_rows()
    return leaves.apply(calls.Reducescatter(leaves.site, options))


@_rejects_on_failure("allgather")
def allgather(
    tree: PyTree, name: str | None = None, process_set: ProcessSet = global_process_set
) -> PyTree:
    """Concatenate the ranks' leaves along axis 0, whose length may differ unless it is traced.

    Args:
        tree: This rank's pytree of arrays.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        A tree of the concatenated leaves, in rank order.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out. Under
            `jit` it arrives as a `jax.errors.JaxRuntimeError`.
    """
    leaves = _Leaves(tree, name, process_set, jnp.atleast_1d)
    return leaves.apply(calls.Allgather(leaves.site))


@_rejects_on_failure("broadcast")
def broadcast(
    tree: PyTree,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> PyTree:
    """Send the root's tree to every rank.

    Args:
        tree: This rank's pytree of arrays.
        root_rank: The rank that sends, as a rank of the whole job.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        The root's tree.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out. Under
            `jit` it arrives as a `jax.errors.JaxRuntimeError`.
    """
    leaves = _Leaves(tree, name, process_set)
    return leaves.apply(calls.Broadcast(leaves.site, operator.index(root_rank)))


def _first_leaf(arguments: Arguments) -> str | None:
    """An alltoall is an operation for each leaf."""
    name, pairs = arguments.get("name"), jax.tree_util.tree_leaves_with_path(arguments.get("tree"))
    path = next((path for path, leaf in pairs if not _is_float0(leaf)), ())
    return f"{name}{jax.tree_util.keystr(path)}" if name else None


@_rejects_on_failure("alltoall", _first_leaf)
def alltoall(
    tree: PyTree,
    splits: Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> PyTree:
    """Send some of each leaf's rows to each rank.

    Args:
        tree: This rank's pytree of arrays.
        splits: How many rows go to each rank, which cannot be traced. By default the rows must
            divide evenly.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.

    Returns:
        A tree of the rows that were sent to this rank. With `splits`, a pair of that and the number
        of rows from each rank.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out. Under
            `jit` it arrives as a `jax.errors.JaxRuntimeError`.
    """
    leaves = _Leaves(tree, name, process_set)
    if splits is None:
        leaves.require_rows(multiple=leaves.site.size)
        return leaves.apply(calls.Alltoall(leaves.site))
    if not leaves.arrays:
        raise ValueError("alltoall with splits needs a tree that holds an array")
    leaves.require_rows()
    call = calls.UnevenAlltoall(leaves.site, tuple(map(operator.index, splits)))
    *results, received = bind(call, leaves.arrays)
    return leaves.rebuild(results), received


class _Leaves:
    """A tree's arrays. They are checked here, since an error in a compiled call loses its type."""

    def __init__(
        self, tree: PyTree, name: str | None, process_set: ProcessSet, convert: Any = jnp.asarray
    ) -> None:
        pairs, self._structure = jax.tree_util.tree_flatten_with_path(tree)
        self._leaves = [leaf for _, leaf in pairs]
        # The gradient of an integer is a float0, which holds nothing.
        self._sent = [i for i, leaf in enumerate(self._leaves) if not _is_float0(leaf)]
        paths = tuple(jax.tree_util.keystr(pairs[i][0]) for i in self._sent)
        self.site = calls.CallSite.of(name, paths, process_set)
        self.arrays = [self._array(n, self._leaves[i], convert) for n, i in enumerate(self._sent)]

    def _array(self, index: int, leaf: Any, convert: Any) -> Array:
        try:
            array = convert(leaf)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{self.site.leaf(index)} is not an array: {error}") from None
        if _is_key(array):
            return jax.random.key_data(array)
        check_dtype(HOST.describe(array)[0], self.site.leaf(index))
        return array

    def options(
        self, op: int, prescale: float, postscale: float, priority: int = 0
    ) -> calls.ReduceOptions:
        options = calls.ReduceOptions(
            choose_op(op, None), float(prescale), float(postscale), priority
        )
        specs = []
        for index, (i, array) in enumerate(zip(self._sent, self.arrays, strict=True)):
            if _is_key(self._leaves[i]):
                raise TypeError(f"{self.site.leaf(index)} is a random key, and cannot be reduced")
            specs.append((self.site.leaf(index), *HOST.describe(array)))
        Reduction(options.op, options.prescale, options.postscale, HOST).check(specs)
        return options

    def require_rows(self, multiple: int = 1) -> None:
        for index, i in enumerate(self._sent):
            shape = jnp.shape(self._leaves[i])
            if not shape or shape[0] % multiple:
                raise ValueError(
                    f"{self.site.leaf(index)} has the shape {shape}, so its rows cannot be divided "
                    f"among {self.site.size} ranks"
                )

    def apply(self, call: calls.Call) -> PyTree:
        return self.rebuild(_binder.get()(call, self.arrays) if self.arrays else [])

    def rebuild(self, results: Sequence[Array]) -> PyTree:
        leaves = list(self._leaves)
        for i, result in zip(self._sent, results, strict=True):
            if _is_key(leaves[i]):
                result = jax.random.wrap_key_data(result, impl=jax.random.key_impl(leaves[i]))
            leaves[i] = result
        return self._structure.unflatten(leaves)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_float0(leaf: Any) -> bool:
    return bool(getattr(leaf, "dtype", None) == jax.dtypes.float0)
