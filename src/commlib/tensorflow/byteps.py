"""BytePS's `push_pull`, and the step of its asynchronous mode."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from commlib.tensorflow import bridge
from commlib.tensorflow.collectives import reduce_group
from commlib.tensorflow.compression import Compression
from commlib.tensorflow.primitives import Call, Tensors
from commlib.tensorflow.rejection import rejects_on_failure
from commlib.tensorflow.session_waits import PendingResult
from commlib.training.device_ops import Tensor
from commlib.training.negotiator import Negotiator
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.push_pull import PushPull
from commlib.training.servers import weights
from commlib.training.servers.weights import SharedWeights

_totals: weakref.WeakKeyDictionary[Negotiator, dict[str, SharedWeights]] = (
    weakref.WeakKeyDictionary()
)


@rejects_on_failure("allreduce")
def push_pull(
    tensor: Tensor,
    scope: str = "",
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    enable_async: bool = False,
    *,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Average or sum a tensor over the ranks, through the parameter servers if there are any.

    Args:
        tensor: This rank's tensor.
        scope: With `enable_async`, names the total if there is no `name`.
        average: True for the average and False for the sum, in place of `op`.
        device_dense: "/cpu:0" sends dense TensorFlow tensors through the host instead of the GPU.
        device_sparse: The same for `IndexedSlices`.
        compression: Any `Compression`. Unless it is lossy, one from `declare` replaces it.
        op: The reduction, by default `Average`.
        enable_async: Whether to add the tensor to a total on the servers, which starts at zero.
            After the first call, that waits for no other rank.
        name: Matches the call across ranks. A lossy compressor needs one, for its residuals.
        priority: Of the operations that are ready on all ranks, the highest goes first.
        process_set: The ranks that take part.

    Returns:
        The average or the sum. With `enable_async`, the servers' new total.

    Raises:
        TypeError, ValueError: An argument is not valid.
        CommError: The ranks' calls differ (`MismatchError`), or a rank failed or timed out.
    """
    if enable_async:
        weights.check(compression)
        return _add_to_total(tf.convert_to_tensor(tensor), name or scope, process_set)
    request = PushPull(name, average, priority, compression, process_set, op)
    keys = [request.key] if request.is_lossy else []
    call = Call(
        name,
        process_set,
        device_dense,
        request.op,
        names=[""],
        keys=keys,
        priority=request.priority,
    )
    return reduce_group([tensor], call, request.compression, device_sparse)[0]


def add_step(shared: SharedWeights, before: Sequence[Tensor], after: Sequence[Tensor]) -> Tensors:
    """`shared.step` for tensors, in eager mode and in graphs."""

    def body(values: Tensors, *_: object) -> PendingResult:
        return PendingResult(lambda: shared.step(values[: len(before)], values[len(before) :]))

    results = [tf.TensorSpec(x.shape, x.dtype) for x in before]
    return bridge.call(body, [*before, *after], results, device="CPU")


def _add_to_total(tensor: Tensor, name: str, process_set: ProcessSet) -> Tensor:
    if not name or process_set is not global_process_set:
        raise ValueError("enable_async needs a name or a scope, and the global process set")

    def body(values: Tensors, *_: object) -> PendingResult:
        totals = _totals.setdefault(process_set.negotiator(), {})
        shared = totals.setdefault(name, SharedWeights(f"the total of {name!r}"))
        return PendingResult(lambda: shared.step([np.zeros_like(values[0])], values))

    return bridge.call(body, [tensor], [tf.TensorSpec(tensor.shape, tensor.dtype)], device="CPU")[0]
