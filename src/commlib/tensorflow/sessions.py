"""Collectives in the graph of a `tf.compat.v1.Session`.

They cannot be chained as in a `tf.function`, since a session would then run more than it was asked
for. So they run in any order, match by names that they get while the graph is built, and wait
without holding a thread of the session's.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph

from commlib.tensorflow.ordering import outside_control_flow
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.spaces import Tensor

_COUNTS = "_commlib_names"
_HAS_BLOCKING_OP = "_commlib_has_blocking_op"
_MOST_SITES = 1_000_003  # calls of one function, or iterations that can be under way at once
_INDEX = {"output_types": [tf.int64], "output_shapes": [[]]}


def is_building() -> bool:
    """Tell whether new ops go into a session's graph, or into a function that it will call."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def traced_name(name: str | None, process_set: ProcessSet = global_process_set) -> str | None:
    """Number a collective of a session's graph now, since they run in no order."""
    if not is_building():
        return name
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        graph = graph.outer_graph
    if not hasattr(graph, _COUNTS):
        setattr(graph, _COUNTS, Counter())
    counts = getattr(graph, _COUNTS)
    counts[name, process_set] += 1
    count = counts[name, process_set]
    return name if name and count == 1 else f"{name or 'in the graph'} {count}"


def claim_thread() -> bool:
    """Tell whether the next op may wait on a session's thread, which is quicker.

    One op of a graph may: all ranks reach it, since no other keeps them from a thread.
    """
    graph = outside_control_flow()
    is_first = not graph.building_function and not hasattr(graph, _HAS_BLOCKING_OP)
    setattr(graph, _HAS_BLOCKING_OP, True)
    return is_first


def call_site() -> Tensor:
    """Return a number that tells apart the runs of the next op within one run of the session.

    They come from the calls of a `tf.function` and the iterations of a loop, in any order.
    """
    return _site_in(tf.compat.v1.get_default_graph())


def _site_in(graph: Any) -> Tensor:
    _serialize_v1_loops(graph)
    if not graph.building_function:
        return tf.constant(0, tf.int64)
    if isinstance(graph, WhileBodyFuncGraph):
        iteration = graph.get_operations()[0].outputs[0]
        return _site_in(graph.outer_graph) * _MOST_SITES + tf.cast(iteration, tf.int64)
    if graph.is_control_flow_graph:
        return _site_in(graph.outer_graph)
    calls = itertools.count()
    with graph.as_default(), tf.control_dependencies(None):
        site = tf.compat.v1.placeholder(tf.int64, [])
    # The public way to give each call a value of its own refuses a session's graph.
    graph._function_captures.add_or_replace(
        key=object(),
        external=lambda: call_site() * _MOST_SITES + next(calls),
        internal=site,
        tracetype=tf.TensorSpec([], tf.int64),
        is_by_ref=True,
    )
    return site


def _serialize_v1_loops(graph: Any) -> None:
    """TensorFlow 1's loops have no counter, so those around the next op get no parallelism."""
    context = graph._get_control_flow_context()
    while context:
        if context.IsWhileContext() and context.parallel_iterations > 1:
            context._parallel_iterations = 1
            for op in graph.get_operations():
                if op.type in ("Enter", "RefEnter") and op._get_control_flow_context() is context:
                    op._set_attr("parallel_iterations", tf.compat.v1.AttrValue(i=1))
        context = context.outer_context


def on_own_thread(
    add_op: Callable[..., list[Tensor]],
    function: Callable[..., list[Tensor]],
    tensors: Sequence[Tensor],
    dtypes: Sequence[Any],
) -> list[Tensor]:
    """Like `add_op(function, [call_site(), *tensors], dtypes)`, for a function that may block."""
    runs = _Runs(function)
    # Not in the op that waits, which a failure elsewhere may cancel on only some of the ranks.
    (number,) = add_op(runs.start, [call_site(), *tensors], [tf.int64])
    with tf.control_dependencies([number]), tf.device("CPU"):
        waited = _asynchronous_op(runs.wait)
    with tf.control_dependencies([waited]):
        return add_op(runs.finish, [number], dtypes)


class _Runs:
    """The runs of one op. Those from one call site have one name, so they take turns."""

    def __init__(self, function: Callable[..., list[Tensor]]) -> None:
        self._function, self._numbers = function, itertools.count()
        self._results: dict[int, Future[list[Tensor]]] = {}
        self._latest: dict[int, threading.Thread] = {}
        self._lock = threading.Lock()

    def start(self, site: Tensor, *values: Tensor) -> list[Tensor]:
        number = next(self._numbers)
        result = self._results[number] = Future()

        def run(earlier: threading.Thread | None) -> None:
            if earlier:
                earlier.join()
            try:
                result.set_result(self._function(site, *values))
            except BaseException as error:
                result.set_exception(error)

        with self._lock:
            self._latest = {key: each for key, each in self._latest.items() if each.is_alive()}
            earlier = self._latest.get(int(site))
            thread = threading.Thread(target=run, args=[earlier], name="commlib-op", daemon=True)
            thread.start()
            self._latest[int(site)] = thread
        return [np.int64(number)]

    def wait(self) -> Tensor:
        for thread in list(self._latest.values()):
            thread.join()
        return np.int64(0)

    def finish(self, number: Tensor) -> list[Tensor]:
        return self._results.pop(int(number)).result()


def _asynchronous_op(function: Callable[[], Tensor]) -> Tensor:
    """Call Python from an iterator, which is the only op that does so on a thread of its own."""

    def element(index: Tensor) -> Tensor:
        return tf.numpy_function(function, [], tf.int64)

    def dataset() -> Tensor:
        calls = tf.raw_ops.MapDataset(
            input_dataset=tf.data.experimental.to_variant(tf.data.Dataset.range(tf.int64.max)),
            other_arguments=[],
            f=_traced(element, tf.TensorSpec([], tf.int64)),
            use_inter_op_parallelism=False,
            **_INDEX,
        )
        # Or it would fetch elements ahead.
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        plain = tf.data.experimental.from_variant(calls, tf.TensorSpec([], tf.int64))
        return tf.data.experimental.to_variant(plain.with_options(options))

    # It lasts from run to run. Making an iterator takes milliseconds.
    iterator = tf.raw_ops.OneShotIterator(dataset_factory=_traced(dataset), **_INDEX)
    return tf.raw_ops.IteratorGetNext(iterator=iterator, **_INDEX)[0]


def _traced(function: Callable[..., Tensor], *specs: tf.TensorSpec) -> Any:
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    concrete.add_to_graph(tf.compat.v1.get_default_graph())
    return concrete
