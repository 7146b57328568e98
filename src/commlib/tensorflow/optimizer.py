"""DistributedOptimizer, for Keras's optimizers and those of `tf.compat.v1.train`."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from commlib.tensorflow import _compat
from commlib.tensorflow.bridge import no_autograph
from commlib.tensorflow.byteps import add_step
from commlib.tensorflow.compression import Compression
from commlib.tensorflow.gradients import GradientReducer
from commlib.training import local_state, optimizer_checks
from commlib.training.basics import Adasum, Average
from commlib.training.device_ops import Tensor
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.servers import weights
from commlib.training.variable_checks import VariableCheck


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Make an optimizer reduce the gradients over the ranks before it applies them.

    Args:
        optimizer: An optimizer of Keras or of `tf.compat.v1.train`.
        name: The name of the wrapper, or for Keras of the allreduce.
        use_locking: Goes to `tf.compat.v1.train.Optimizer`.
        device_dense: "/cpu:0" sends dense TensorFlow tensors through the host instead of the GPU.
        device_sparse: The same for `IndexedSlices`.
        compression: Any `Compression`, lossy ones included.
        sparse_as_dense: Whether to make sparse gradients dense before they are reduced.
        backward_passes_per_step: How many backward passes add up before each reduction.
        op: `Average`, `Sum`, or `Adasum`, which combines the steps of the ranks' own optimizers.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies the average.
        average_aggregated_gradients: Whether to average those passes instead of summing them.
        num_groups: Has no effect: all gradients are sent as one group.
        groups: Has no effect.
        process_set: The ranks that reduce. The others keep their own gradients.
        scale_local_gradients: Whether to divide local gradients by the number of ranks.

    Returns:
        A Keras optimizer itself, changed as by `commlib.keras`. Any other in a wrapper.

    Raises:
        TypeError, ValueError: An argument is not valid.
    """
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        # Horovod's API takes a Keras optimizer here too, which commlib.keras implements.
        from commlib.tensorflow import keras

        return keras.DistributedOptimizer(
            optimizer, name, device_dense, device_sparse, compression, sparse_as_dense,
            gradient_predivide_factor, op, backward_passes_per_step, average_aggregated_gradients,
            num_groups, groups, process_set, scale_local_gradients,
        )  # fmt: skip
    optimizer_checks.passes(backward_passes_per_step)
    reducer = GradientReducer(
        device_dense, device_sparse, compression, sparse_as_dense, op, gradient_predivide_factor,
        process_set, scale_local_gradients,
    )  # fmt: skip
    name = name or f"Distributed{type(optimizer).__name__}"
    common = optimizer, name, use_locking, reducer, backward_passes_per_step
    if weights.is_asynchronous(process_set):
        weights.check(compression, op)
        if backward_passes_per_step > 1:
            raise ValueError("in the asynchronous mode this optimizer takes one pass for each step")
        return _AsynchronousOptimizer(*common)
    if op == Adasum:
        return _AdasumOptimizer(*common)
    if backward_passes_per_step > 1:
        return _AccumulatingOptimizer(*common, is_averaged=average_aggregated_gradients)
    return _ReducingOptimizer(*common)


class _Wrapper(tf.compat.v1.train.Optimizer):  # type: ignore[misc]
    def __init__(
        self, inner: Any, name: str, use_locking: bool, reducer: GradientReducer, passes: int
    ) -> None:
        super().__init__(use_locking, name)
        self._inner, self._reducer, self._passes = inner, reducer, passes
        # One that is made in a trace is made again in the next, which may come on only some ranks.
        is_traced = tf.inside_function()
        self._check = None if is_traced else VariableCheck("weights", reducer.process_set)
        _compat.add_to_checkpoints(self, inner, "optimizer")

    def register_local_var(self, var: Any) -> None:
        """Keep the gradient of `var` on this rank."""
        self._reducer.keep_local(var)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.compute_gradients(*args, **kwargs)

    def apply_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._inner.apply_gradients(*args, **kwargs)

    def get_slot(self, var: Any, name: str) -> Any:
        return self._inner.get_slot(var, name)

    def get_slot_names(self) -> Any:
        return self._inner.get_slot_names()

    def variables(self) -> Any:
        return self._inner.variables()

    def _reduce(self, grads: Any, variables: Any, weights: Any = None) -> list[Tensor]:
        check = self._check or self._reducer.check_of(variables)
        return self._reducer(grads, variables, check, weights)


class _ReducingOptimizer(_Wrapper):
    """Reduces in `compute_gradients`, so that a caller who clips next clips the average."""

    def compute_gradients(self, *args: Any, **kwargs: Any) -> Any:
        grads, variables = zip(*super().compute_gradients(*args, **kwargs), strict=True)
        return list(zip(self._reduce(grads, variables), variables, strict=True))


class _AsynchronousOptimizer(_Wrapper):
    """Applies its own gradients, pushes that step to the servers, and pulls their weights."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._shared = weights.SharedWeights("weights")

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        variables = [variable for _, variable in pairs if not self._reducer.is_local(variable)]
        before = [_snapshot(variable) for variable in variables]
        with tf.control_dependencies(before):
            stepped = self._inner.apply_gradients(pairs, *args, **kwargs)
        with tf.control_dependencies(_ops(stepped)):
            newest = add_step(self._shared, before, [each.read_value() for each in variables])
        return tf.group([each.assign(x) for each, x in zip(variables, newest, strict=True)])


class _PeriodicOptimizer(_Wrapper):
    """Communicates once in several passes, and keeps a total for each variable meanwhile."""

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = [(grad, variable) for grad, variable in grads_and_vars if grad is not None]
        if not pairs:
            raise ValueError("no variable has a gradient")
        grads, variables = zip(*pairs, strict=True)
        with tf.init_scope():
            totals = [_compat.zeros_slot(self, variable, "total") for variable in variables]
            count = _compat.non_slot_variable(
                self, tf.constant(0, tf.int64), "passes", variables[0]
            )
        self._declare_local_state(count, totals)

        def apply_totals() -> Tensor:
            with tf.control_dependencies(self._apply_totals(totals, variables)):
                cleared = [total.assign(tf.zeros_like(total)) for total in totals]
            with tf.control_dependencies(cleared):
                return tf.constant(True)

        # A session orders ops only by their dependencies.
        with tf.control_dependencies(self._add(grads, totals, variables)):
            is_due = tf.equal(count.assign_add(1) % self._passes, 0)
        with tf.control_dependencies([tf.cond(is_due, apply_totals, lambda: tf.constant(False))]):
            return tf.no_op(name) if global_step is None else global_step.assign_add(1, name=name)

    @no_autograph
    def _declare_local_state(self, count: Any, totals: Any) -> None:
        """Declare the variables that a broadcast must not overwrite."""

    def _add(self, grads: Any, totals: Any, variables: Any) -> list[Any]:
        raise NotImplementedError

    def _apply_totals(self, totals: Any, variables: Any) -> list[Any]:
        raise NotImplementedError


class _AccumulatingOptimizer(_PeriodicOptimizer):
    def __init__(self, *args: Any, is_averaged: bool) -> None:
        super().__init__(*args)
        self._divisor = self._passes if is_averaged else 1
        self._totals: dict[int, Any] = {}

    def _declare_local_state(self, count: Any, totals: Any) -> None:
        self._totals.update((id(total), total) for total in totals)
        local_state.declare(count, self._totals.values)

    def _add(self, grads: Any, totals: Any, variables: Any) -> list[Any]:
        pairs = zip(totals, map(tf.convert_to_tensor, grads), strict=True)
        # In float16 the sum of the passes may not fit where their mean does.
        return [
            total.assign_add(grad / self._divisor if grad.dtype == tf.float16 else grad)
            for total, grad in pairs
        ]

    def _apply_totals(self, totals: Any, variables: Any) -> list[Any]:
        sums = [total.read_value() for total in totals]
        means = [x if x.dtype == tf.float16 else x / self._divisor for x in sums]
        grads = self._reduce(means, variables)
        return _ops(self._inner.apply_gradients(zip(grads, variables, strict=True)))


class _AdasumOptimizer(_PeriodicOptimizer):
    """Adasum works on the steps that the ranks' own optimizers took, and not on gradients."""

    def _add(self, grads: Any, totals: Any, variables: Any) -> list[Any]:
        starts = [_snapshot(variable) for variable in variables]
        with tf.control_dependencies(starts):
            stepped = self._inner.apply_gradients(zip(grads, variables, strict=True))
        with tf.control_dependencies(_ops(stepped)):
            triples = zip(totals, variables, starts, strict=True)
            return [total.assign_add(now.read_value() - start) for total, now, start in triples]

    def _apply_totals(self, totals: Any, variables: Any) -> list[Any]:
        own = [total.read_value() for total in totals]
        starts = [now.read_value() - step for now, step in zip(variables, own, strict=True)]
        steps = self._reduce(own, variables, starts)
        triples = zip(variables, starts, steps, strict=True)
        return [variable.assign(start + step) for variable, start, step in triples]


def _snapshot(variable: Any) -> Tensor:
    value = variable.read_value()
    # Reading one of TensorFlow 1's reference variables gives its memory, which a step overwrites.
    is_reference = variable.dtype != variable.dtype.base_dtype
    return tf.raw_ops.DeepCopy(x=value) if is_reference else value


def _ops(op: Any) -> list[Any]:
    return [] if op is None else [op]  # eager mode has none
