"""Tracing `tf.function`s again when the ranks have changed, if a trace has read their numbers."""

import gc

import tensorflow as tf

from commlib.tensorflow import _compat
from commlib.training import process_sets

_has_trace_read = False


def drop_traces() -> None:
    """Drop every function's traces, since one graph may hold another. TensorFlow has no list."""
    for each in gc.get_objects():
        # Not isinstance, which would load lazy modules and proxies.
        if tf.types.experimental.PolymorphicFunction in type(each).__mro__:
            _compat.clear_traces(each)


def _note_query() -> None:
    global _has_trace_read
    _has_trace_read = _has_trace_read or tf.inside_function()


def _note_change() -> None:
    global _has_trace_read
    if _has_trace_read:
        _has_trace_read = tf.inside_function()  # whose trace is not in a cache yet
        drop_traces()


process_sets.on_query.append(_note_query)
process_sets.on_change.append(_note_change)
