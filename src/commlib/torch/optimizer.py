"""`DistributedOptimizer`: its arguments, and the choice of its wrapper class."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from commlib.torch.algorithm_wrappers import LocalAlgorithmWrapper, wrap_with_algorithm
from commlib.torch.compression import Compression, bucket_cast
from commlib.torch.gradient import ParameterGradient
from commlib.torch.joining import sync_after_join
from commlib.torch.tensors import export, restore
from commlib.torch.wrappers import AdasumWrapper, AveragingWrapper, Wrapper
from commlib.training import basics, optimizer_checks
from commlib.training.algorithms import Algorithm
from commlib.training.buckets import Bucket
from commlib.training.casting import Compressed
from commlib.training.compression import LossyCompressor
from commlib.training.device_ops import Tensor
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reducer import Reducer
from commlib.training.reduction import ReduceOp
from commlib.training.replicas import ReplicaCheck
from commlib.training.servers.algorithm import AsynchronousMode
from commlib.training.servers.weights import is_asynchronous

Groups = int | Sequence[Iterable[torch.Tensor]] | None


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    algorithm: Algorithm | str | None = None,
) -> Any:
    """Wrap an optimizer, so that its gradients are reduced over the ranks.

    The gradients are sent while the backward pass runs, and are final when `backward` returns.
    `step` raises `DivergenceError` if the ranks' weights have come to differ. All ranks must make
    their optimizers in the same order.

    Args:
        optimizer: A `torch.optim.Optimizer`.
        named_parameters: `model.named_parameters()`, for errors, stall warnings and the timeline.
        compression: Any `Compression`, lossy ones included.
        backward_passes_per_step: How many backward passes add up before each reduction.
        op: The reduction. With `Adasum` each rank steps alone, and the steps are combined.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies the average.
        num_groups: The deprecated name of `groups`.
        groups: A number of buckets for each dtype, or lists of parameters that share a bucket.
        sparse_as_dense: Whether to make sparse gradients dense before they are reduced.
        process_set: The ranks that reduce. The others keep their own gradients.
        algorithm: Another update rule from `algorithms`, or its name.

    Returns:
        An instance of the optimizer's class, with the same groups and state.

    Raises:
        TypeError, ValueError: An argument is not valid, or `init` has not been called.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )
    if isinstance(optimizer, Wrapper):
        raise ValueError("the optimizer is a DistributedOptimizer already")
    op = optimizer_checks.reduction(op, compression, gradient_predivide_factor)
    optimizer_checks.passes(backward_passes_per_step)
    if num_groups:
        warnings.warn("num_groups is deprecated: pass groups", DeprecationWarning, stacklevel=2)
    bucket_count, group_of = _read_groups(num_groups or None if groups is None else groups)
    name_of = _read_names(optimizer, named_parameters)
    may_grow = basics.session().driver is not None  # which also explains a missing init()

    if algorithm is None and is_asynchronous(process_set):
        algorithm = AsynchronousMode()
    with_algorithm = None
    if algorithm is not None:
        with_algorithm = wrap_with_algorithm(
            algorithm, optimizer, name_of, compression, op, process_set
        )
    is_checked = with_algorithm is None or with_algorithm.algorithm.keeps_weights_equal
    check = ReplicaCheck(process_set=process_set) if is_checked else None

    def with_arguments(
        wrapper: AdasumWrapper | AveragingWrapper | LocalAlgorithmWrapper,
    ) -> Wrapper:
        wrapper.gradient_predivide_factor = gradient_predivide_factor
        wrapper.sparse_as_dense, wrapper.process_set = sparse_as_dense, process_set
        wrapper._name_of, wrapper._check = name_of, check
        wrapper.set_backward_passes_per_step(backward_passes_per_step)
        if process_set is global_process_set and not isinstance(wrapper, LocalAlgorithmWrapper):
            sync_after_join(wrapper)
        return wrapper

    if isinstance(with_algorithm, LocalAlgorithmWrapper):
        return with_arguments(with_algorithm)

    has_peers = process_set.included() and process_set.size() != 1
    if op == ReduceOp.Adasum and (has_peers or may_grow):
        adasum = AdasumWrapper.wrap(optimizer)
        adasum.distribute(compression, process_set)
        return with_arguments(adasum)

    compressor = compression if isinstance(compression, LossyCompressor) else None
    is_encoded = compression is not Compression.none and compressor is None
    reducer = Reducer(
        op=op,
        prescale=1 / gradient_predivide_factor,
        postscale=gradient_predivide_factor,
        bucket_count=bucket_count,
        encode=functools.partial(_encode, compression) if is_encoded else None,
        compressor=compressor,
        process_set=process_set,
    )

    # SparseAdam refuses a dense gradient, which would also hide the rows whose gradient is zero.
    needs_sparse = isinstance(optimizer, torch.optim.SparseAdam)

    def describe(parameter: torch.Tensor, position: int) -> ParameterGradient:
        return ParameterGradient(
            parameter,
            name_of(parameter, position),
            group_of.get(parameter),
            sparse_as_dense=sparse_as_dense and not needs_sparse,
            op=reducer.op,
            process_set=process_set,
        )

    averaging = with_algorithm or AveragingWrapper.wrap(optimizer)
    averaging.distribute(reducer, describe, check)
    return with_arguments(averaging)


def _read_names(
    optimizer: torch.optim.Optimizer, named_parameters: Iterable[tuple[str, torch.Tensor]] | None
) -> Callable[[torch.Tensor, int], str]:
    """Return a function that names a parameter, given it and its position in the optimizer."""
    pairs = [] if named_parameters is None else list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters must hold pairs, as model.named_parameters() does")
    if repeated := [
        name for name, count in Counter(name for name, _ in pairs).items() if count > 1
    ]:
        raise ValueError(f"the names in named_parameters must be unique, unlike {repeated}")
    names = {parameter: str(name) for name, parameter in pairs}
    unnamed = [p for group in optimizer.param_groups for p in group["params"] if p not in names]
    if named_parameters is not None and unnamed:
        raise ValueError(
            f"named_parameters lacks {len(unnamed)} of the optimizer's parameters, "
            f"such as one of shape {list(unnamed[0].shape)}"
        )
    return lambda parameter, position: names.get(parameter) or f"parameter {position}"


def _read_groups(groups: Groups) -> tuple[int, dict[torch.Tensor, int]]:
    """Return the number of buckets that was asked for, and the group of each listed parameter."""
    if groups is None or (isinstance(groups, int) and groups > 0):
        return groups or 0, {}
    problem = "groups must be a positive integer, or a list of lists of parameters"
    if not isinstance(groups, Sequence):
        raise ValueError(f"{problem}, not {groups!r}")
    group_of: dict[torch.Tensor, int] = {}
    for number, group in enumerate(groups):
        if isinstance(group, torch.Tensor) or not isinstance(group, Iterable):
            raise ValueError(f"{problem}, but holds a {type(group).__name__}")
        for parameter in group:
            if not isinstance(parameter, torch.Tensor):
                raise ValueError(
                    f"{problem}, but group {number} holds a {type(parameter).__name__}"
                )
            if group_of.setdefault(parameter, number) != number:
                raise ValueError(f"groups {group_of[parameter]} and {number} share a parameter")
    return 0, group_of


def _encode(
    compression: Any, bucket: Bucket
) -> tuple[list[Tensor], Callable[[list[Tensor]], None]]:
    # A compressor of the user's may count on getting one gradient at a time.
    members: Sequence[Any] = bucket.members
    cast = bucket_cast(compression)
    slots = [restore(bucket.flat)] if cast else [member.slot for member in members]
    sent = Compressed(cast or compression, slots)

    def decode(results: list[Tensor]) -> None:
        for slot, result in zip(slots, sent.decompress(map(restore, results)), strict=True):
            slot.copy_(result)

    return export(sent.tensors, bucket.name)[0], decode
