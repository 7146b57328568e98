"""Every use of Keras's private names by this adapter."""

import functools
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras

from commlib._util.compat import PrivateNames

_private = PrivateNames("keras", "3.5 to 3.16")

_JAX_STATE = [
    f"{kind}_variables" for kind in ("trainable", "non_trainable", "optimizer", "metrics")
]

# ---- Models ----


def veto_automatic_xla(is_vetoed: Callable[[Any], bool]) -> None:
    """Have `jit_compile="auto"` mean False for the models that `is_vetoed` accepts."""
    resolve = _private.get(keras.Model, "_resolve_auto_jit_compile")

    @functools.wraps(resolve)
    def resolve_auto_jit_compile(model: Any) -> bool:
        return not is_vetoed(model) and bool(resolve(model))

    keras.Model._resolve_auto_jit_compile = resolve_auto_jit_compile


def store_jax_state(model: Any, state: Sequence[Any]) -> None:
    """Write the state that a JAX training step has returned into the model's variables."""
    _private.set(model, "_jax_state_synced", False)
    model._jax_state = dict(zip(_JAX_STATE, state, strict=True))
    model.jax_state_sync()


def all_layers(model: Any) -> list[Any]:
    """Return the model's layers at every depth."""
    return list(_private.get(model, "_flatten_layers")())


def end_dataset_epoch() -> None:
    """Call a PyDataset's `on_epoch_end`. Only the frame of the running `fit` can reach it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "fit" and "epoch_iterator" in frame.f_locals:
            _private.get(frame.f_locals["epoch_iterator"], "data_adapter").on_epoch_end()
            return


# ---- Optimizers ----


def pass_counter(optimizer: Any) -> Any:
    """Return the variable that counts calls of `apply`. `iterations` counts only the updates."""
    return _private.get(optimizer, "_iterations")


def learning_rate(optimizer: Any) -> Any:
    """Return the variable or the schedule."""
    return _private.get(optimizer, "_learning_rate")


def trained_variables(optimizer: Any) -> Any:
    return _private.get(optimizer, "_trainable_variables")


def accumulators(optimizer: Any) -> list[Any]:
    """Return the variables in which the optimizer adds up gradients, if it does."""
    if not (optimizer.built and optimizer.gradient_accumulation_steps):
        return []
    return list(_private.get(optimizer, "_accumulated_gradients"))


def accumulators_of(optimizer: Any, variables: Sequence[Any]) -> list[Any]:
    """Return the accumulator of each variable, or raise Keras's error for an unknown one."""
    _private.get(optimizer, "_check_variables_are_known")(variables)
    index_of, found = _private.get(optimizer, "_get_variable_index"), accumulators(optimizer)
    return [found[index_of(variable)] for variable in variables]


def moving_averages(optimizer: Any) -> list[Any]:
    """Return the moving averages of the weights, if the optimizer has `use_ema`."""
    if not (optimizer.built and optimizer.use_ema):
        return []
    return list(_private.get(optimizer, "_model_variables_moving_average"))


@contextmanager
def before_moving_averages(optimizer: Any, callback: Callable[[], None]) -> Iterator[None]:
    """Within the block, have the optimizer call `callback` before it updates those averages."""
    name = "_update_model_variables_moving_average"
    update = _private.get(type(optimizer), name)

    def update_after_callback(*args: Any) -> None:
        callback()
        update(optimizer, *args)

    vars(optimizer)[name] = update_after_callback
    try:
        yield
    finally:
        del vars(optimizer)[name]


def rmsprop_momentums(optimizer: Any) -> Any:
    return _private.get(optimizer, "_momentums")
