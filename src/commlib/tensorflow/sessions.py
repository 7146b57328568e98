"""Collectives in the graph of a `tf.compat.v1.Session`.

They cannot be chained as in a `tf.function`, since a session would then run more than it was asked
for. So they run in any order, and match by names that they get while the graph is built.
"""

import itertools
from collections import Counter
from typing import Any

import tensorflow as tf

from commlib.tensorflow import _compat
from commlib.training.device_ops import Tensor
from commlib.training.process_sets import ProcessSet, global_process_set

_COUNTS = "_commlib_names"
_HAS_BLOCKING_OP = "_commlib_has_blocking_op"
_MAX_SITES = 1_000_003  # calls of one function, or iterations that can be under way at once


def is_building() -> bool:
    """Return whether new ops go into a session's graph, or into a function that it will call."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def session_graph() -> Any:
    """Return the graph that holds the current function, branch or loop."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        graph = graph.outer_graph
    return graph


def traced_name(name: str | None, process_set: ProcessSet = global_process_set) -> str | None:
    """Number a collective of a session's graph now, since they run in no order."""
    if not is_building():
        return name
    graph = session_graph()
    if not hasattr(graph, _COUNTS):
        setattr(graph, _COUNTS, Counter())
    counts = getattr(graph, _COUNTS)
    counts[name, process_set] += 1
    count = counts[name, process_set]
    return name if name and count == 1 else f"{name or 'in the graph'} {count}"


def claim_thread() -> bool:
    """Return whether the next op may wait on a session's thread, which is quicker.

    One op of a graph may: all ranks reach it, since no other keeps them from a thread. It must be
    outside functions and loops, or it could run several times at once.
    """
    graph = tf.compat.v1.get_default_graph()
    is_inside = graph.building_function or _compat.v1_control_flow_context(graph)
    if is_inside or hasattr(graph, _HAS_BLOCKING_OP):
        return False
    setattr(graph, _HAS_BLOCKING_OP, True)
    return True


def call_site() -> Tensor:
    """Return a number that tells apart the runs of the next op within one run of the session.

    They come from the calls of a `tf.function` and the iterations of a loop, in any order.
    """
    return _site_in(tf.compat.v1.get_default_graph())


def _site_in(graph: Any) -> Tensor:
    _serialize_v1_loops(graph)
    if not graph.building_function:
        return tf.constant(0, tf.int64)
    if _compat.is_loop_body(graph):
        iteration = graph.get_operations()[0].outputs[0]
        return _site_in(graph.outer_graph) * _MAX_SITES + tf.cast(iteration, tf.int64)
    if graph.is_control_flow_graph:
        return _site_in(graph.outer_graph)
    calls = itertools.count()
    with graph.as_default(), tf.control_dependencies(None):
        site = tf.compat.v1.placeholder(tf.int64, [])
    _compat.capture_for_each_call(graph, site, lambda: call_site() * _MAX_SITES + next(calls))
    return site


def _serialize_v1_loops(graph: Any) -> None:
    """TensorFlow 1's loops have no counter, so those around the next op get no parallelism."""
    context = _compat.v1_control_flow_context(graph)
    while context:
        if context.IsWhileContext() and context.parallel_iterations > 1:
            _compat.serialize_v1_loop(graph, context)
        context = context.outer_context
