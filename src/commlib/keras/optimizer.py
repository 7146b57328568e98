"""DistributedOptimizer."""

from collections.abc import Sequence
from typing import Any

import keras

from commlib.keras import hooks, saved_arguments
from commlib.keras.compression import Compression
from commlib.keras.reducers import Options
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
    """Make `optimizer` reduce the gradients over the ranks before it applies them, and return it.

    It keeps its class and its state, so that a saved model loads where there is no commlib.
    All gradients travel as one group, whatever `num_groups` and `groups` say.
    """
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        kind = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
        raise ValueError(f"optimizer must be an instance of keras.optimizers.Optimizer, not {kind}")
    if op not in (Average, Sum, Adasum):
        raise ValueError(f"gradients are reduced by Average, Sum or Adasum, not {op!r}")
    op = optimizer_checks.reduction(op, compression, gradient_predivide_factor)
    options = Options(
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
    """Return a DistributedOptimizer that leaves the weights of `local_layers` to each rank."""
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
