"""What takes the place of a distributed optimizer's `apply`."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
from keras import ops

from commlib.keras import _compat
from commlib.keras.byteps import pushing_step
from commlib.keras.reducers import ReducerOptions, make_reducer
from commlib.keras.replicas import OptimizerCheck
from commlib.training import local_state
from commlib.training.basics import Adasum, Min
from commlib.training.device_ops import Tensor
from commlib.training.servers import weights


class DistributedApply:
    """Reduces the gradients, and then has the optimizer's own class apply them.

    All three back ends reach `apply`, and do so before any clipping.
    """

    def __init__(self, optimizer: Any, options: ReducerOptions, sums_passes: bool) -> None:
        self._optimizer, self._sums_passes = optimizer, sums_passes
        self._options, self._shared = options, weights.SharedWeights("weights")
        self.reducer = make_reducer(options)
        self.check = OptimizerCheck("weights", options.process_set)
        local_state.declare(_compat.pass_counter(optimizer), self._local_state)
        self._min_reducer = make_reducer(
            ReducerOptions(f"{options.name} are finite", Min, options.process_set)
        )

    def __call__(self, grads: Sequence[Tensor], trainable_variables: Any = None) -> Any:
        optimizer, grads = self._optimizer, list(grads)
        given = None if trainable_variables is None else list(trainable_variables)
        variables = _compat.trained_variables(optimizer) if given is None else given
        # Otherwise Keras has an error of its own, or nothing to do.
        if not grads or len(grads) != len(variables):
            return type(optimizer).apply(optimizer, grads, given)
        grads, options = self._reduce(grads, list(variables)), self._options
        around: AbstractContextManager[None] = nullcontext()
        if self._is_asynchronous():
            weights.check(options.compression, options.op)
            shared = [each for each in variables if not self.reducer.is_local(each)]
            around = pushing_step(self._shared, shared)
        elif options.op == Adasum and options.process_set.included() is not False:
            around = self._combining_steps(grads, variables)
        with around:
            return type(optimizer).apply(optimizer, grads, given)

    def on_all_ranks(self, flag: Tensor) -> Tensor:
        if self._is_asynchronous():
            return flag  # nobody waits for a rank that skips its step
        return self._min_reducer([ops.cast(flag, "float32")], [None])[0] > 0

    def _is_asynchronous(self) -> bool:
        return weights.is_asynchronous(self._options.process_set)

    def _combine(self, grads: list[Tensor], variables: list[Any]) -> list[Tensor]:
        if self._is_asynchronous() or self._options.op == Adasum:
            return grads  # these modes combine the steps, not the gradients
        return self.reducer(grads, variables, self.check)

    def _local_state(self) -> list[Any]:
        """Return the optimizer's variables that depend on this rank's own gradients."""
        optimizer = self._optimizer
        if self._options.op != Adasum:
            return _compat.accumulators(optimizer)
        scalars = _compat.pass_counter(optimizer), _compat.learning_rate(optimizer)
        shared = {id(each) for each in (*scalars, *_compat.moving_averages(optimizer))}
        return [each for each in optimizer.variables if id(each) not in shared]

    @contextmanager
    def _combining_steps(self, grads: list[Tensor], variables: list[Any]) -> Iterator[None]:
        """Adasum works on the steps that the ranks' own optimizers take in the block."""
        optimizer = self._optimizer
        # Only on PyTorch may another rank have a gradient that this one lacks.
        is_torch = keras.backend.backend() == "torch"
        pairs = zip(grads, variables, strict=True)
        trained = [v for grad, v in pairs if _is_trained(v) and (is_torch or grad is not None)]
        starts = [ops.copy(variable) for variable in trained]
        is_due = self._is_due() if optimizer.gradient_accumulation_steps else None

        @functools.cache
        def combine() -> None:
            own = [ops.subtract(now, start) for now, start in zip(trained, starts, strict=True)]
            reduce = functools.partial(self.reducer, own, trained, self.check, starts)
            steps = reduce() if is_due is None else ops.cond(is_due, reduce, lambda: own)
            for variable, start, step in zip(trained, starts, steps, strict=True):
                value = ops.add(start, step)
                variable.assign(variable.constraint(value) if variable.constraint else value)

        # Combine first, or each rank would average weights of its own.
        with _compat.before_moving_averages(optimizer, combine):
            yield
        combine()

    def _is_due(self) -> Tensor:
        """Return whether the next pass is the last before an update."""
        passes = self._optimizer.gradient_accumulation_steps
        return ops.equal(ops.mod(ops.add(_compat.pass_counter(self._optimizer), 1), passes), 0)

    def _reduce(self, grads: list[Tensor], variables: list[Any]) -> list[Tensor]:
        real = [i for i, variable in enumerate(variables) if _is_trained(variable)]
        reduce = self._combine
        if self._optimizer.gradient_accumulation_steps:
            reduce = self._reduce_if_due
            if not self._optimizer.built:
                with keras.name_scope(self._optimizer.name):
                    self._optimizer.build(variables)
        reduced = reduce([grads[i] for i in real], [variables[i] for i in real])
        for index, grad in zip(real, reduced, strict=True):
            grads[index] = grad
        return grads

    def _reduce_if_due(self, grads: list[Tensor], variables: list[Any]) -> list[Tensor]:
        """Let Keras accumulate, and in the last pass hand it the reduced total as the gradient."""
        optimizer = self._optimizer
        passes, is_due = optimizer.gradient_accumulation_steps, self._is_due()
        accumulators = _compat.accumulators_of(optimizer, variables)
        grads = [
            _dense(grad, accumulator) for grad, accumulator in zip(grads, accumulators, strict=True)
        ]
        scale = optimizer.loss_scale_factor or 1  # Keras has unscaled what it stored

        def reduce_totals() -> list[Tensor]:
            totals = [
                None if grad is None else grad + accumulator * scale
                for grad, accumulator in zip(grads, accumulators, strict=True)
            ]
            # The ranks send no more than the update needs, which may just fit in float16.
            if not self._sums_passes:
                totals = [None if total is None else total / passes for total in totals]
            # Keras will divide by the number of passes.
            return [None if x is None else x * passes for x in self._combine(totals, variables)]

        results = ops.cond(is_due, reduce_totals, lambda: grads)
        _order_after(_compat.pass_counter(optimizer), results)
        for accumulator in accumulators:
            accumulator.assign(
                ops.where(is_due, ops.zeros_like(accumulator.value), accumulator.value)
            )
        return list(results)


def _is_trained(variable: Any) -> bool:
    """A float8 layer's scales come as gradients, but are local to their rank."""
    return not getattr(variable, "overwrite_with_gradient", False)


def _order_after(counter: Any, grads: Sequence[Tensor | None]) -> None:
    """After an error a graph would still count the pass, and so add its total to the next one."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.control_dependencies([grad for grad in grads if grad is not None]):
            counter.assign_add(0)


def _dense(grad: Tensor | None, accumulator: Any) -> Tensor | None:
    backend = keras.backend.backend()
    if grad is not None and backend == "tensorflow":
        import tensorflow as tf

        return tf.convert_to_tensor(grad)
    # Only PyTorch can have a gradient in one pass and none in the next.
    if grad is None and backend == "torch" and ops.any(accumulator):
        return ops.zeros_like(accumulator)
    return grad


def distributed_apply(optimizer: Any) -> DistributedApply | None:
    """Return the `apply` of an optimizer or of its inner one, or None if not distributed."""
    apply = getattr(innermost(optimizer), "apply", None)
    return apply if isinstance(apply, DistributedApply) else None


def innermost(optimizer: Any) -> Any:
    is_scaling = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaling else optimizer
