"""Calls the engine on TensorFlow's tensors: at once in eager mode, or as an op of a graph."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from commlib.communicator.tensors import Label, restore
from commlib.tensorflow import _compat, errors, gpu, ordering, session_waits, sessions
from commlib.tensorflow.errors import P, T
from commlib.tensorflow.session_waits import PendingResult
from commlib.training.callback_errors import tagging
from commlib.training.device_ops import HOST, DeviceOps, Tensor

Body = Callable[[list[Tensor], DeviceOps, str | None], PendingResult]

# XLA may be given a function that was traced without it. Its own error then shows this name.
_OP_NAME = "commlib_needs_jit_compile_False"
# TensorFlow aborts on memory that is aligned to less.
_ALIGNMENT = 64
# A smaller result is copied in less time than DLPack takes.
_SHARED_BYTES = 128 << 10


def no_autograph(function: Callable[P, T]) -> Callable[P, T]:
    """Keep AutoGraph out of a function that calls no user code.

    Converting takes seconds, slows down an op's Python, and warns of syntax that it does not know.
    """
    wrapper: Callable[P, T] = tf.autograph.experimental.do_not_convert(function)
    return wrapper


@no_autograph
def call(
    body: Body,
    tensors: Sequence[Tensor],
    results: Sequence[tf.TensorSpec],
    *,
    name: str | None = None,
    number: Tensor | None = None,
    device: str = "",
    is_step: bool = False,
) -> list[Tensor]:
    """Run `body` on the values of `tensors`. Its work gives tensors that match `results`.

    Its last argument is the name for its operation: `name`, with the value of `number` if any.
    `is_step` is for the reduction of gradients, which may claim a session's thread.
    """
    device_ops = gpu.gpu_ops_for(tensors, device)
    inputs = tensors if number is None else [*tensors, number]

    def start(*values: Tensor, name: str | None = name) -> PendingResult:
        if number is not None:
            name, values = f"{name} #{int(values[-1])}", values[:-1]
        if device_ops is None:
            return body([_array(value) for value in values], HOST, name)

        def finish() -> list[Tensor]:
            # In a session this may run on a new thread, where eager mode may be off.
            with _compat.eager_mode(), device_ops.side_stream(None, values):
                done = body([tf.identity(x) for x in values], device_ops, name).finish()
                return [tf.convert_to_tensor(x) for x in done]

        return PendingResult(finish)

    def run(*values: Tensor) -> list[Tensor]:
        return start(*values).finish()

    if tf.executing_eagerly():
        done = _run_now(run, *inputs)
        return done if device_ops else [_tensor(array) for array in done]
    refuse_xla()

    def start_at(site: Tensor, *values: Tensor) -> PendingResult:
        return start(*values, name=f"{name}, call {int(site) + 1}" if int(site) else name)

    def add_op(function: Callable[..., Any], values: Sequence[Tensor], types: Any) -> Any:
        wrap = tf.py_function if device_ops else tf.numpy_function
        return wrap(tagging(function), values, types, name=_OP_NAME)

    dtypes = [result.dtype for result in results]
    if not sessions.is_building():
        outputs = ordering.in_trace_order(lambda: add_op(run, inputs, dtypes))
    elif is_step and sessions.claim_thread():
        outputs = add_op(run, inputs, dtypes)
    else:
        outputs = session_waits.add_ops(add_op, start_at, [sessions.call_site(), *inputs], dtypes)
    for output, result in zip(outputs, results, strict=True):
        output.set_shape(result.shape)
    return outputs


_run_now = errors.translating(operator.call)


def refuse_xla() -> None:
    """Raise while tracing, since XLA's own error comes later and names only an op."""
    if _compat.is_in_xla():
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
