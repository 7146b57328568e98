"""Every use of TensorFlow's private names by this adapter, and of one of Keras's."""

import functools
import itertools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from commlib._util.compat import PrivateNames
from commlib.training.device_ops import Tensor

_private = PrivateNames("tensorflow", "2.18 to 2.22")
_of_keras = PrivateNames("keras", "3.5 to 3.16")

# Takes the original function, and then the arguments of a call to it.
Wrapper = Callable[..., Any]


def _wrap(private: PrivateNames, owner: Any, name: str, wrapper: Wrapper) -> None:
    original = private.get(owner, name)
    wrapped = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    setattr(owner, name, wrapped)


def eager_mode() -> AbstractContextManager[None]:
    scope: AbstractContextManager[None] = _internal("eager_context.eager_mode")()
    return scope


def is_in_xla() -> bool:
    return _internal("get_enclosing_xla_context")() is not None


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
@functools.cache
def _internal(name: str) -> Any:
    return _private.resolve(f"tensorflow:__internal__.{name}")


# ---- The graphs of `tf.function` ----


def orders_stateful_ops(graph: Any) -> bool:
    """Return whether the graph adds control dependencies itself. That of a gradient does not."""
    return bool(_private.get(graph, "_add_control_dependencies"))


def chain_in_order_of_creation(ops: Iterable[Any]) -> list[Any]:
    """Make each of these existing ops wait for the one before it, and return them in that order."""
    ordered = sorted(ops, key=lambda op: _private.get(op, "_id"))
    for earlier, later in itertools.pairwise(ordered):
        _private.get(later, "_add_control_input")(earlier)
    return ordered


def wrap_gradients(wrapper: Wrapper) -> None:
    """Wrap the function that adds the ops of a gradient to a graph."""
    module = _private.resolve("tensorflow.python.ops.gradients_util")
    _wrap(_private, module, "_GradientsHelper", wrapper)


def register_resource_resolver(resolver: Callable[[Any, Any, Any], bool]) -> None:
    """Have `tf.function` ask `resolver(op, reads, writes)` which variables an op uses."""
    module = "tensorflow.python.framework.auto_control_deps"
    _private.resolve(f"{module}:register_acd_resource_resolver")(resolver)


def clear_traces(function: Any) -> None:
    # An object that has no attributes yet is still being constructed.
    if isinstance(function, type(tf.function(print))) and vars(function):
        _private.get(function, "_function_cache").clear()


# ---- Sessions ----


def wrap_session_run(wrapper: Wrapper) -> None:
    """Wrap the method through which every session runs its graph."""
    session = _private.resolve("tensorflow.python.client.session:BaseSession")
    _wrap(_private, session, "_call_tf_sessionrun", wrapper)


def is_loop_body(graph: Any) -> bool:
    module = "tensorflow.python.ops.control_flow_v2_func_graphs"
    return isinstance(graph, _private.resolve(f"{module}:WhileBodyFuncGraph"))


def v1_control_flow_context(graph_or_op: Any) -> Any:
    """Return the innermost loop or branch of TensorFlow 1's kind, or None."""
    return _private.get(graph_or_op, "_get_control_flow_context")()


def serialize_v1_loop(graph: Any, context: Any) -> None:
    """Have a loop that is being built run one iteration at a time."""
    _private.set(context, "_parallel_iterations", 1)
    for op in graph.get_operations():
        if op.type in ("Enter", "RefEnter") and v1_control_flow_context(op) is context:
            _private.get(op, "_set_attr")("parallel_iterations", tf.compat.v1.AttrValue(i=1))


def capture_for_each_call(graph: Any, placeholder: Tensor, make: Callable[[], Tensor]) -> None:
    """Have each call of a function feed `make()`. The public way refuses a session's graph."""
    _private.get(graph, "_function_captures").add_or_replace(
        key=object(),
        external=make,
        internal=placeholder,
        tracetype=tf.TensorSpec(placeholder.shape, placeholder.dtype),
        is_by_ref=True,
    )


# ---- The optimizers of `tf.compat.v1.train` ----


def add_to_checkpoints(optimizer: Any, child: Any, name: str) -> None:
    _private.get(optimizer, "_track_trackable")(child, name)


def zeros_slot(optimizer: Any, variable: Any, name: str) -> Any:
    """Return the optimizer's slot of this name for `variable`, and create it if it is new."""
    return _private.get(optimizer, "_zeros_slot")(variable, name, optimizer.get_name())


def non_slot_variable(optimizer: Any, initial: Tensor, name: str, beside: Any) -> Any:
    """Return the optimizer's variable of this name, and create it if it is new."""
    return _private.get(optimizer, "_create_non_slot_variable")(initial, name, beside)


# ---- Keras's batch normalization ----


def set_moments(layer: Any, moments: Callable[[Tensor, Tensor | None], Any]) -> None:
    """Have one layer get its mean and variance from `moments(inputs, mask)`."""
    _of_keras.set(layer, "_moments", moments)


def wrap_moments(wrapper: Wrapper) -> None:
    """Wrap the method that computes the mean and variance in every such layer."""
    _wrap(_of_keras, keras.layers.BatchNormalization, "_moments", wrapper)
