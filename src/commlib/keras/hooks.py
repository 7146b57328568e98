"""What a model does without asking the optimizer.

Keras has no public way to reach it, so some of its methods are wrapped.
"""

import functools
from typing import Any

import keras

from commlib.keras import replicas
from commlib.keras.step import distributed_apply


@functools.cache
def install() -> None:
    _agree_on_overflow()
    if keras.backend.backend() == "tensorflow":
        _turn_off_automatic_xla()
    else:
        for name in ("fit", "train_on_batch"):
            _raise_divergence_from(name)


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


def _turn_off_automatic_xla() -> None:
    """On a GPU, `jit_compile="auto"` means XLA, which cannot call Python."""
    resolve = keras.Model._resolve_auto_jit_compile

    @functools.wraps(resolve)
    def resolve_auto_jit_compile(model: Any) -> bool:
        # A step of the user's own may use optimizers that `compile` has not been told of.
        has_own_step = type(model).train_step is not keras.Model.train_step
        if has_own_step or distributed_apply(getattr(model, "optimizer", None)):
            return False
        return bool(resolve(model))

    keras.Model._resolve_auto_jit_compile = resolve_auto_jit_compile


def _raise_divergence_from(name: str) -> None:
    """JAX turns a step's error into its own, and Keras into a copy that has only the message."""
    train = getattr(keras.Model, name)

    @functools.wraps(train)
    def train_or_raise(*args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        except Exception as error:
            if (divergence := replicas.quoted_in(error)) is None:
                raise
            if keras.backend.backend() == "jax":
                from commlib.jax.primitive import finish_queued

                finish_queued()  # or the error would fail every later step
            raise divergence from None

    setattr(keras.Model, name, train_or_raise)
