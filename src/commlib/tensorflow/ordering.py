"""Makes a `tf.function` run its collectives one at a time, in the order in which they were traced.

A collective blocks the thread that runs it. Left to the executor, two ranks could each fill their
thread pool with a different one, and wait for ever.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from commlib.tensorflow import _compat

_LAST = "_commlib_last_collective"


def in_trace_order(make_op: Callable[[], list[Any]]) -> list[Any]:
    """Add a collective to the current graph, and return its outputs."""
    graph = tf.compat.v1.get_default_graph()
    handle = _order_variable().handle
    if graph.is_control_flow_graph:
        # The gradient of a branch cannot capture an eager tensor itself.
        handle = _outside_control_flow().capture(handle)
    # tf.function orders the users of a variable, even across nested functions, branches and loops.
    # It does not do so in the gradient of a function, so each graph also has a chain of its own.
    with tf.control_dependencies(getattr(graph, _LAST, [])):
        read = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.bool)
    with tf.control_dependencies([read]):
        outputs = make_op()
    with tf.control_dependencies(outputs):
        done = [tf.raw_ops.AssignVariableOp(resource=handle, value=False)]
    setattr(graph, _LAST, done)
    # Such a gradient would also lose a collective on the ranks that do not need its result.
    with tf.control_dependencies(done):
        graph.control_outputs.append(tf.no_op())
    return outputs


def _outside_control_flow() -> Any:
    """Return the graph of the function that holds the current branch or loop."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and graph.is_control_flow_graph:
        graph = graph.outer_graph
    return graph


@functools.cache
def _order_variable() -> Any:
    _compat.wrap_gradients(_differentiate_in_order)
    with tf.init_scope(), tf.device("CPU"):
        return tf.Variable(False, trainable=False, name="commlib_order")


def _differentiate_in_order(differentiate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Add the functions, branches and loops that hold collectives to a gradient's chain.

    TensorFlow has no public hook for that: it calls their cached gradients without asking us.
    """
    gradients = differentiate(*args, **kwargs)
    graph = tf.compat.v1.get_default_graph()
    if graph.building_function and not _compat.orders_stateful_ops(graph):
        handles = [inner for outer, inner in graph.captures if outer is _order_variable().handle]
        users = _compat.chain_in_order_of_creation({op for x in handles for op in x.consumers()})
        graph.control_outputs.extend(users[-1:])
    return gradients
