"""Collectives for use between training steps. They go through the host's memory."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from commlib.keras.compression import Compression
from commlib.keras.rejection import rejects_on_failure
from commlib.training import basics, collectives, local_state, variable_checks
from commlib.training.casting import Compressed
from commlib.training.device_ops import Tensor
from commlib.training.mismatch import label_of, labelled
from commlib.training.operation import Operation
from commlib.training.process_sets import ProcessSet, global_process_set


@rejects_on_failure("allreduce")
def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Tensor:
    """Reduce a value over the ranks, between training steps.

    Args:
        value: This rank's tensor, array or number.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        average: True for the average and False for the sum, in place of `op`.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        op: The reduction, by default `Average`.
        compression: `Compression.fp16`, `.bf16`, or an object with `compress` and `decompress`.

    Returns:
        The reduction, as a tensor of the back end.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    submit = functools.partial(
        collectives.allreduce,
        name=name,
        op=collectives.choose_op(op, average),
        prescale=prescale_factor,
        postscale=postscale_factor,
    )
    return reduce_value(value, compression, submit)


@rejects_on_failure("allgather")
def allgather(value: Any, name: str | None = None) -> Tensor:
    """Concatenate the ranks' values along axis 0, whose length may differ by rank.

    Args:
        value: This rank's tensor, array or number.
        name: The name that matches the call across ranks. Unnamed calls match in order.

    Returns:
        The values in rank order, as a tensor of the back end.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return _result(collectives.allgather([as_array(value)], name=name))


@rejects_on_failure("broadcast")
def broadcast(value: Any, root_rank: int, name: str | None = None) -> Tensor:
    """Send the root's value to every rank, between training steps.

    Args:
        value: This rank's tensor, array or number.
        root_rank: The rank that sends, as a rank of the whole job.
        name: The name that matches the call across ranks. Unnamed calls match in order.

    Returns:
        The root's value, as a tensor of the back end.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return _result(collectives.broadcast([as_array(value)], root_rank, name=name))


@rejects_on_failure("reducescatter")
def reducescatter(value: Any, name: str | None = None, op: int = basics.Average) -> Tensor:
    """Reduce a value over the ranks, and divide its rows among them.

    Args:
        value: This rank's tensor, array or number.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        op: The reduction, by default `Average`.

    Returns:
        This rank's rows of the reduction. The first ranks get any rows that are left over.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    op = collectives.choose_op(op, None)
    return _result(collectives.reducescatter([as_array(value)], name=name, op=op))


@rejects_on_failure("broadcast", "variables")
def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrite variables with the root's, between training steps.

    Args:
        variables: Keras variables.
        root_rank: The rank that sends, as a rank of the whole job.
        process_set: The ranks that take part.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    variables = list(variables)
    current = [as_array(variable) for variable in variables]
    operation = collectives.broadcast(current, root_rank, name="variables", process_set=process_set)
    with labelled([label_of(variable) for variable in variables]):
        received = operation.wait()
    variable_checks.after_broadcast(variables, process_set)
    if basics.rank() == root_rank:
        return
    counters = local_state.counters_of(variables)
    kept = {own for own, counter in counters.items() if current[counter] == received[counter]}
    for position, variable in enumerate(variables):
        if position not in kept:
            variable.assign(received[position])


def broadcast_global_variables(root_rank: int) -> None:
    """Raise, since Keras 3 has no global variables.

    Args:
        root_rank: Is not used.

    Raises:
        RuntimeError: Always. Use `broadcast_variables` or the broadcast callback.
    """
    raise RuntimeError(
        "Keras 3 has no global variables: pass callbacks.BroadcastGlobalVariablesCallback to fit, "
        "or call broadcast_variables(model.weights, root_rank)"
    )


def reduce_value(
    value: Any, compression: Any, submit: Callable[[list[Tensor]], Operation[list[Tensor]]]
) -> Tensor:
    """Compress `value`, have `submit` reduce it as a NumPy array, and decompress the result."""
    sent = Compressed(compression, [keras.ops.convert_to_tensor(value)])
    return sent.decompress([_result(submit([as_array(sent.tensors[0])]))])[0]


def as_array(value: Any) -> NDArray[Any]:
    tensor = keras.ops.convert_to_tensor(value)
    if keras.backend.backend() == "tensorflow" and hasattr(tensor, "numpy"):
        return np.asarray(tensor.numpy())  # Keras's way fails for a bfloat16 scalar
    return np.asarray(keras.ops.convert_to_numpy(tensor))


def _result(operation: Operation[list[Tensor]]) -> Tensor:
    return keras.ops.convert_to_tensor(operation.wait()[0])
