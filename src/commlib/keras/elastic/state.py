"""`KerasState`, and how Keras's objects are saved and restored."""

from typing import Any

import keras

from commlib.keras.values import as_array
from commlib.training.elastic import ObjectState, frameworks
from commlib.training.elastic.frameworks import StateHandler
from commlib.training.elastic.variables import paired


class KerasState(ObjectState):
    """The elastic state of a model and its optimizer, which are restored in place.

    Args:
        model: A Keras model that has been built.
        optimizer: Its optimizer, by default the compiled one. It is built if need be.
        **values: Further values to keep, which become attributes.

    Raises:
        TypeError: `model` is not a Keras model.
        ValueError: It has not been built.
    """

    def __init__(self, model: Any, optimizer: Any = None, **values: Any) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"model must be a Keras model, not {type(model).__name__}")
        if not model.built:
            raise ValueError("the model has no weights yet: call model.build(input_shape) first")
        optimizer = optimizer or getattr(model, "optimizer", None)
        # A new rank needs variables to receive the values of ranks that have stepped.
        if optimizer is not None and not optimizer.built:
            optimizer.build(model.trainable_variables)
        super().__init__(model=model, optimizer=optimizer, **values)


def _variables(value: Any) -> list[Any]:
    if isinstance(value, keras.Variable):
        return [value]
    if isinstance(value, keras.optimizers.Optimizer):
        return list(value.variables)
    # On JAX, `fit` writes the newest values to the variables only on request.
    if hasattr(value, "jax_state_sync"):
        value.jax_state_sync()
    # Not its variables, whose seeds would have all ranks drop out the same units.
    return list(value.weights)


def _read(value: Any) -> list[Any]:
    return [as_array(variable.value) for variable in _variables(value)]


def _write(value: Any, arrays: list[Any]) -> None:
    for variable, array in paired(_variables(value), arrays):
        variable.assign(array)
        if keras.backend.backend() == "torch":
            variable.value.grad = None


def _is_keras_object(value: Any) -> bool:
    return isinstance(value, keras.Layer | keras.optimizers.Optimizer | keras.Variable)


# On PyTorch a layer is a torch.nn.Module too, whose keys differ with the layers' names.
frameworks.handlers.append(StateHandler(_is_keras_object, _read, _write, priority=1))
