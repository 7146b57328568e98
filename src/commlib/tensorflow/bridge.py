"""Calls the engine on TensorFlow's tensors: at once in eager mode, or as an op of a graph."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from commlib.communicator.tensors import Label, restore
from commlib.tensorflow import errors, gpu, ordering, sessions
from commlib.training.spaces import HOST, Space, Tensor

Body = Callable[[list[Tensor], Space, str | None], list[Tensor]]

# XLA may meet a function that was traced without it. Its own error then shows this name.
_OP_NAME = "commlib_needs_jit_compile_False"
# TensorFlow aborts on memory that is aligned to less.
_ALIGNMENT = 64
# A smaller result is copied in less time than DLPack takes.
_SHARED_BYTES = 128 << 10


def call(
    body: Body,
    tensors: Sequence[Tensor],
    results: Sequence[tf.TensorSpec],
    *,
    name: str | None = None,
    number: Tensor | None = None,
    device: str = "",
    may_block: bool = False,
) -> list[Tensor]:
    """Run `body` on the values of `tensors`. It returns tensors that match `results`.

    Its last argument is the name for its operation: `name`, with the value of `number` if any.
    `may_block` is for the one op that has claimed a session's thread.
    """
    space = gpu.space_for(tensors, device)
    inputs = tensors if number is None else [*tensors, number]

    def run(*values: Tensor, name: str | None = name) -> list[Tensor]:
        if number is not None:
            name, values = f"{name} #{int(values[-1])}", values[:-1]
        if space is None:
            return body([_array(value) for value in values], HOST, name)
        # A session's op runs on a new thread, where eager mode may be off.
        with tf.__internal__.eager_context.eager_mode(), space.working(None, values):
            done = body([tf.identity(x) for x in values], space, name)
            return [tf.convert_to_tensor(x) for x in done]

    if tf.executing_eagerly():
        done = _run_now(run, *inputs)
        return done if space else [_tensor(array) for array in done]
    refuse_xla()

    def run_at(site: Tensor, *values: Tensor) -> list[Tensor]:
        return run(*values, name=f"{name}, call {int(site) + 1}" if int(site) else name)

    def add_op(function: Callable[..., Any], values: Sequence[Tensor], types: Any) -> Any:
        wrap = tf.py_function if space else tf.numpy_function
        return wrap(errors.recording(function), values, types, name=_OP_NAME)

    dtypes = [result.dtype for result in results]
    if not sessions.is_building():
        outputs = ordering.in_turn(lambda: add_op(run, inputs, dtypes))
    elif may_block:
        outputs = add_op(run, inputs, dtypes)
    else:
        outputs = sessions.on_own_thread(add_op, run_at, inputs, dtypes)
    for output, result in zip(outputs, results, strict=True):
        output.set_shape(result.shape)
    return outputs


_run_now = errors.translating(operator.call)


def refuse_xla() -> None:
    """Raise while tracing, since XLA's own error comes later and names only an op."""
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(
            "commlib's operations cannot be compiled by TensorFlow's XLA: pass jit_compile=False "
            "to tf.function or Model.compile, or compile only the parts that do not communicate"
        )


def _array(value: Tensor) -> NDArray[Any]:
    # A tensor offers its memory as a buffer, which cannot describe bfloat16.
    is_copied = tf.is_tensor(value) and value.dtype == tf.bfloat16
    return np.asarray(value.numpy() if is_copied else value)


def _tensor(array: NDArray[Any]) -> Tensor:
    if array.nbytes < _SHARED_BYTES or array.ctypes.data % _ALIGNMENT:
        return tf.convert_to_tensor(array)
    is_bfloat16 = array.dtype.name == "bfloat16"
    return restore(array.view(np.uint16) if is_bfloat16 else array, is_bfloat16, Label.TENSORFLOW)
