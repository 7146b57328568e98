"""Changes to how Keras compiles and runs a training step, outside the optimizer.

Keras has no public hooks for these, so some of its methods are wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras

from commlib.keras import _compat, replicas
from commlib.keras.step import distributed_apply
from commlib.training import basics


@functools.cache
def install() -> None:
    if keras.backend.backend() == "tensorflow":
        # On a GPU, `jit_compile="auto"` means XLA, which cannot call Python.
        _compat.veto_automatic_xla(_may_communicate)
    else:
        _raise_divergence_after_steps()
    _agree_on_overflow()


def drop_compiled_steps() -> None:
    """A step that was compiled before its optimizer was distributed would not communicate."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from commlib.tensorflow.retracing import drop_traces

        drop_traces()
    elif backend == "jax":
        import jax

        jax.clear_caches()


def _agree_on_overflow() -> None:
    """Loss scaling skips a step that overflowed. If one rank did so alone, the rest would wait."""
    check_locally = keras.optimizers.LossScaleOptimizer.check_finite

    @functools.wraps(check_locally)
    def check_finite(optimizer: Any, grads: Any) -> Any:
        is_finite = check_locally(optimizer, grads)
        apply = distributed_apply(optimizer)
        return apply.on_all_ranks(is_finite) if apply else is_finite

    keras.optimizers.LossScaleOptimizer.check_finite = check_finite


def _may_communicate(model: Any) -> bool:
    # A step of the user's own may use optimizers that `compile` has not been told of.
    has_own_step = type(model).train_step is not keras.Model.train_step
    return has_own_step or distributed_apply(getattr(model, "optimizer", None)) is not None


def _raise_divergence_after_steps() -> None:
    """Raised inside a step, it would lose its attributes, and on JAX its type and the weights."""
    make = keras.Model.make_train_function

    @functools.wraps(make)
    def make_train_function(model: Any, *args: Any, **kwargs: Any) -> Any:
        result = make(model, *args, **kwargs)
        is_wrapped = getattr(model.train_function, "func", None) is _train
        if _may_communicate(model) and not is_wrapped:
            model.train_function = functools.partial(_train, model, model.train_function)
        return result

    keras.Model.make_train_function = make_train_function


def _train(model: Any, function: Callable[..., Any], *args: Any) -> Any:
    is_jax = keras.backend.backend() == "jax"
    with replicas.deferring_errors() as errors:
        try:
            result = function(*args)
        finally:
            if is_jax:
                from commlib.jax.ordering import finish_queued

                finish_queued()  # so that all ranks raise after the same step
    if is_jax:
        basics.await_devices()  # before a callback can save weights from an aborted call
    if not errors:
        return result
    if is_jax:
        _compat.store_jax_state(model, result[1])
    raise errors[0]
