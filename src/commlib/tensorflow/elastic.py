"""Elastic training for TensorFlow: `hvd.elastic`. See docs/elastic.md."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from commlib.training import elastic
from commlib.training.elastic import *  # noqa: F403
from commlib.training.elastic import frameworks, variables
from commlib.training.elastic.frameworks import StateHandler

__all__ = ["TensorFlowKerasState", "TensorFlowState"]
__all__ += elastic.__all__


class TensorFlowState(elastic.ObjectState):
    """The elastic state of some variables, which are restored in place.

    Args:
        variables: The variables. By default, the global ones of the session's graph.
        session: The `tf.compat.v1.Session` that holds their values, if any.
        **values: Further values to keep, which become attributes.

    Raises:
        ValueError: There is neither `variables` nor `session`.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **values: Any
    ) -> None:
        if variables is None:
            if session is None:
                raise ValueError(
                    "only the graph of a tf.compat.v1.Session has global variables: "
                    "pass variables, such as model.variables + optimizer.variables"
                )
            variables = session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        held = _Variables(variables)
        held.session = self.session = session
        super().__init__(variables=held, **values)


def TensorFlowKerasState(
    model: Any, optimizer: Any = None, backend: object = None, **values: Any
) -> elastic.ObjectState:
    """Return a `commlib.keras.elastic.KerasState`.

    Args:
        model: A Keras model that has been built.
        optimizer: Its optimizer, by default the compiled one. It is built if need be.
        backend: Has no effect.
        **values: Further values to keep, which become attributes.

    Raises:
        TypeError: `model` is not a Keras model.
        ValueError: It has not been built.
    """
    # Horovod's API has it here too, though commlib.keras implements it.
    from commlib.tensorflow.keras.elastic import KerasState

    return KerasState(model, optimizer, **values)


class _Variables(list[Any]):
    session: Any = None

    def read(self) -> list[Any]:
        if wrong := [each for each in self if not hasattr(each, "assign")]:
            raise TypeError(f"only variables can be restored, not a {type(wrong[0]).__name__}")
        return self.session.run(list(self)) if self.session else [each.numpy() for each in self]

    def write(self, arrays: list[Any]) -> None:
        for variable, array in variables.paired(self, arrays):
            if self.session:
                # This adds no op to the graph, which may be finalized.
                self.session.run(variable.initializer, {variable.initializer.inputs[1]: array})
            else:
                variable.assign(array)


def _is_module(value: Any) -> bool:
    return isinstance(value, tf.Module)


frameworks.callback_error_types.append(tf.errors.UnknownError)
frameworks.handlers += [
    StateHandler(lambda x: isinstance(x, _Variables), _Variables.read, _Variables.write),
    StateHandler(
        lambda x: isinstance(x, tf.Variable), lambda x: x.numpy(), lambda x, y: x.assign(y)
    ),
    StateHandler(
        _is_module,
        lambda module: _Variables(module.variables).read(),
        lambda module, arrays: _Variables(module.variables).write(arrays),
    ),
]
