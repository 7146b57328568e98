"""Horovod's collectives on tensors, in eager mode and in graphs.

`ignore_name_scope` has no effect: a name never includes the scope.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from commlib.tensorflow import bridge, gpu, primitives, slices
from commlib.tensorflow.compression import Compression
from commlib.tensorflow.primitives import Call, Tensors
from commlib.tensorflow.rejection import rejects_on_failure
from commlib.tensorflow.session_waits import PendingResult
from commlib.training import collectives
from commlib.training.basics import Average, Sum
from commlib.training.casting import Compressed
from commlib.training.collectives import choose_op
from commlib.training.compression import LossyCompressor
from commlib.training.device_ops import Tensor
from commlib.training.process_sets import ProcessSet, global_process_set


@rejects_on_failure("allreduce")
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Tensor:
    """Reduce a tensor over the ranks.

    Args:
        tensor: This rank's tensor or `IndexedSlices`.
        average: True for the average and False for the sum, in place of `op`.
        device_dense: "/cpu:0" sends dense TensorFlow tensors through the host instead of the GPU.
        device_sparse: The same for `IndexedSlices`.
        compression: `Compression.fp16`, `.bf16`, or an object with `compress` and `decompress`.
        op: The reduction, by default `Average`.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.
        ignore_name_scope: Has no effect.

    Returns:
        A new tensor with the reduction. `IndexedSlices` stay sparse.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
        NotImplementedError: `IndexedSlices` are reduced by neither `Average` nor `Sum`.
    """
    op = choose_op(op, average)
    call = Call(name, process_set, device_dense, op, prescale_factor, postscale_factor)
    return reduce_group([tensor], call, compression, device_sparse)[0]


@rejects_on_failure("allreduce")
def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> Tensors:
    """Do `allreduce` for several tensors, as one operation.

    Args:
        tensors: This rank's tensors or `IndexedSlices`.
        average: True for the average and False for the sum, in place of `op`.
        device_dense: "/cpu:0" sends dense TensorFlow tensors through the host instead of the GPU.
        device_sparse: The same for `IndexedSlices`.
        compression: `Compression.fp16`, `.bf16`, or an object with `compress` and `decompress`.
        op: The reduction, by default `Average`.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        ignore_name_scope: Has no effect.
        name: The name that matches the call across ranks. Unnamed calls match in order.

    Returns:
        A list with the result for each tensor.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
        NotImplementedError: `IndexedSlices` are reduced by neither `Average` nor `Sum`.
    """
    op = choose_op(op, average)
    call = Call(name, process_set, device_dense, op, prescale_factor, postscale_factor)
    return reduce_group(list(tensors), call, compression, device_sparse)


@rejects_on_failure("reducescatter")
def reducescatter(
    tensor: Tensor,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduce a tensor over the ranks, and divide its rows among them.

    Args:
        tensor: This rank's tensor.
        device_dense: "/cpu:0" sends dense TensorFlow tensors through the host instead of the GPU.
        compression: `Compression.fp16`, `.bf16`, or an object with `compress` and `decompress`.
        op: The reduction, by default `Average`.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        process_set: The ranks that take part.
        ignore_name_scope: Has no effect.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        This rank's rows of the reduction. The first ranks get any rows that are left over.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    op = choose_op(op, None)
    call = Call(name, process_set, device_dense, op, prescale_factor, postscale_factor)
    return _compressed(primitives.reducescatter, [tensor], call, compression)[0]


@rejects_on_failure("reducescatter")
def grouped_reducescatter(
    tensors: Iterable[Tensor],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensors:
    """Do `reducescatter` for several tensors, as one operation.

    Args:
        tensors: This rank's tensors.
        device_dense: "/cpu:0" sends dense TensorFlow tensors through the host instead of the GPU.
        compression: `Compression.fp16`, `.bf16`, or an object with `compress` and `decompress`.
        op: The reduction, by default `Average`.
        process_set: The ranks that take part.
        prescale_factor: Multiplies the input before the reduction.
        postscale_factor: Multiplies the result.

    Returns:
        A list with the result for each tensor.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    op = choose_op(op, None)
    call = Call(None, process_set, device_dense, op, prescale_factor, postscale_factor)
    return _compressed(primitives.reducescatter, tensors, call, compression)


@rejects_on_failure("allgather")
def allgather(
    tensor: Tensor,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Concatenate the ranks' tensors along axis 0, whose length may differ by rank.

    Args:
        tensor: This rank's tensor.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        ignore_name_scope: Has no effect.
        process_set: The ranks that take part.

    Returns:
        The ranks' tensors, concatenated in rank order.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return grouped_allgather([tensor], name, process_set=process_set)[0]


@rejects_on_failure("allgather")
def grouped_allgather(
    tensors: Iterable[Tensor],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensors:
    """Do `allgather` for several tensors, as one operation.

    Args:
        tensors: This rank's tensors.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        ignore_name_scope: Has no effect.
        process_set: The ranks that take part.

    Returns:
        A list with the result for each tensor.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return primitives.allgather(_dense(tensors), Call(name, process_set))


@rejects_on_failure("broadcast")
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Send the root's tensor to every rank.

    Args:
        tensor: This rank's tensor.
        root_rank: The rank that sends, as a rank of the whole job.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        ignore_name_scope: Has no effect.
        process_set: The ranks that take part.

    Returns:
        A copy of the root's tensor.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    return primitives.broadcast(_dense([tensor]), root_rank, Call(name, process_set))[0]


@rejects_on_failure("alltoall")
def alltoall(
    tensor: Tensor,
    splits: Tensor | None = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """Send some of a tensor's rows to each rank.

    Args:
        tensor: This rank's tensor.
        splits: How many rows go to each rank. By default they are divided evenly.
        name: The name that matches the call across ranks. Unnamed calls match in order.
        ignore_name_scope: Has no effect.
        process_set: The ranks that take part.

    Returns:
        The rows that were sent to this rank. With `splits`, a pair of those and the number of rows
        from each rank.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    counts = None if splits is None else tf.convert_to_tensor(splits)
    arrived, rows = primitives.alltoall(
        tf.convert_to_tensor(tensor), counts, Call(name, process_set)
    )
    return arrived if splits is None else (arrived, rows)


def join(device: int = -1) -> Tensor:
    """Add zeros to the other ranks' allreduces until all ranks have joined.

    Args:
        device: Has no effect, since the rank uses the one GPU that it sees, if any.

    Returns:
        The last rank to join, as an int32 tensor.

    Raises:
        CommError: A rank failed or timed out.
    """
    device_ops = gpu.own_gpu_ops()
    ops_by_device = {device_ops.device: device_ops} if device_ops else {}

    def body(*_: object) -> PendingResult:
        return PendingResult(lambda: [np.array(collectives.join(ops_by_device).wait(), np.int32)])

    return bridge.call(body, [], [tf.TensorSpec([], tf.int32)], device="CPU")[0]


def reduce_group(tensors: Tensors, call: Call, compression: Any, device_sparse: str) -> Tensors:
    """Reduce the dense tensors in one operation, and gather the sparse ones in another."""
    sparse = [i for i, x in enumerate(tensors) if isinstance(x, tf.IndexedSlices)]
    dense = [i for i, x in enumerate(tensors) if not isinstance(x, tf.IndexedSlices)]
    if sparse and call.op not in (Average, Sum):
        raise NotImplementedError(
            f"IndexedSlices cannot be reduced by {call.op.name}: make them dense, with "
            "tf.convert_to_tensor or sparse_as_dense=True"
        )

    def part(indices: list[int]) -> tuple[Tensors, Call]:
        labels = call.labels and [call.labels[i] for i in indices]
        names = call.names and [call.names[i] for i in indices]
        keys = call.keys and [call.keys[i] for i in indices]
        return [tensors[i] for i in indices], replace(call, labels=labels, names=names, keys=keys)

    group, dense_call = part(dense)
    if call.keys and isinstance(compression, LossyCompressor):
        results = primitives.allreduce(_dense(group), dense_call, compression)
    else:
        results = _compressed(primitives.allreduce, group, dense_call, compression)
    group, sparse_call = part(sparse)
    results += slices.allreduce(group, replace(sparse_call, device=device_sparse))
    by_index = dict(zip(dense + sparse, results, strict=True))
    return [by_index[i] for i in range(len(tensors))]


def _compressed(
    collective: Any, tensors: Iterable[Tensor], call: Call, compression: Any
) -> Tensors:
    sent = Compressed(compression, _dense(tensors))
    return sent.decompress(collective(sent.tensors, call))


def _dense(tensors: Iterable[Tensor]) -> Tensors:
    return [tf.convert_to_tensor(x) for x in tensors]
