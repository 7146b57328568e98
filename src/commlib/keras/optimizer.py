"""DistributedOptimizer."""

from collections.abc import Sequence
from typing import Any

import keras

from commlib.keras import hooks, saved_arguments
from commlib.keras.compression import Compression
from commlib.keras.reducers import ReducerOptions
from commlib.keras.step import DistributedApply, innermost
from commlib.training import optimizer_checks
from commlib.training.basics import Adasum, Average, Sum
from commlib.training.process_sets import ProcessSet, global_process_set


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Make an optimizer reduce the gradients over the ranks before it applies them.

    It keeps its class and its state, so that a saved model loads where there is no commlib.

    Args:
        optimizer: A `keras.optimizers.Optimizer`.
        name: The name of the allreduce, by default "gradients".
        device_dense: "/cpu:0" sends dense TensorFlow tensors through the host instead of the GPU.
        device_sparse: The same for `IndexedSlices`.
        compression: Any `Compression`, lossy ones included.
        sparse_as_dense: Whether to make sparse gradients dense before they are reduced.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies the average.
        op: `Average`, `Sum`, or `Adasum`, which combines the steps of the ranks' own optimizers.
        backward_passes_per_step: Batches for each update. Above 1, the optimizer must not be built
            yet.
        average_aggregated_gradients: Whether to average those passes instead of summing them.
        num_groups: Has no effect: all gradients are sent as one group.
        groups: Has no effect.
        process_set: The ranks that reduce. The others keep their own gradients.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.

    Returns:
        `optimizer` itself.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        raise ValueError(f"optimizer must be an instance of keras.optimizers.Optimizer, not {kind}")
    if op not in (Average, Sum, Adasum):
        raise ValueError(f"gradients are reduced by Average, Sum or Adasum, not {op!r}")
    op = optimizer_checks.reduction(op, compression, gradient_predivide_factor)
    options = ReducerOptions(
        name or "gradients", op, process_set, compression, gradient_predivide_factor,
        scale_local_gradients, device_dense, device_sparse, sparse_as_dense,
    )  # fmt: skip
    inner = innermost(optimizer)
    # Without a number of passes, an optimizer that has one goes on as it did.
    has_passes = backward_passes_per_step != 1 or saved_arguments.read(inner).sums_passes
    sums_passes = has_passes and not average_aggregated_gradients
    _accumulate(inner, backward_passes_per_step)
    apply = DistributedApply(inner, options, sums_passes)
    saved_arguments.write(inner, options.op, sums_passes)
    hooks.install()
    if inner.built:
        hooks.drop_compiled_steps()
    inner.apply = apply
    optimizer.register_local_var = apply.reducer.keep_local
    return optimizer


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """Do `DistributedOptimizer`, but do not reduce the gradients of some layers.

    Args:
        optimizer: A `keras.optimizers.Optimizer`.
        name: The name of the allreduce, by default "gradients".
        device_dense: "/cpu:0" sends dense TensorFlow tensors through the host instead of the GPU.
        device_sparse: The same for `IndexedSlices`.
        compression: Any `Compression`, lossy ones included.
        sparse_as_dense: Whether to make sparse gradients dense before they are reduced.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies the average.
        op: `Average`, `Sum`, or `Adasum`, which combines the steps of the ranks' own optimizers.
        groups: Has no effect.
        process_set: The ranks that reduce. The others keep their own gradients.
        local_layers: The built layers whose gradients stay on their rank.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.

    Returns:
        `optimizer` itself.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
    layers = [] if local_layers is None else keras.tree.flatten(local_layers)
    if not all(isinstance(layer, keras.Layer) and layer.built for layer in layers):
        raise ValueError("local_layers must be Keras layers that have been built")
    optimizer = DistributedOptimizer(
        optimizer, name, device_dense, device_sparse, compression, sparse_as_dense,
        gradient_predivide_factor, op, groups=groups, process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )  # fmt: skip
    for layer in layers:
        for weight in layer.trainable_weights:
            optimizer.register_local_var(weight)
    return optimizer


def _accumulate(optimizer: Any, passes: int) -> None:
    """Use Keras's own accumulators, which JAX carries from step to step and a checkpoint holds."""
    passes = optimizer_checks.passes(passes)
    own = optimizer.gradient_accumulation_steps
    if passes in (1, own):
        return
    if own:
        raise ValueError(
            f"backward_passes_per_step is {passes}, but the optimizer has "
            f"gradient_accumulation_steps={own}: give one, or the same number"
        )
    if optimizer.built:
        raise ValueError("backward_passes_per_step needs an optimizer that has not been built yet")
    optimizer.gradient_accumulation_steps = passes
