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
from commlib.tensorflow.session_waits import Work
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
    """Return the average or the sum over the ranks. `scope` has no effect on that.

    With `enable_async`, add the tensor to the servers' total for its `name` or `scope`, which
    starts at zero, and return that total.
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

    def body(values: Tensors, *_: object) -> Work:
        return Work(lambda: shared.step(values[: len(before)], values[len(before) :]))

    results = [tf.TensorSpec(x.shape, x.dtype) for x in before]
    return bridge.call(body, [*before, *after], results, device="CPU")


def _add_to_total(tensor: Tensor, name: str, process_set: ProcessSet) -> Tensor:
    if not name or process_set is not global_process_set:
        raise ValueError("enable_async needs a name or a scope, and the global process set")

    def body(values: Tensors, *_: object) -> Work:
        totals = _totals.setdefault(process_set.negotiator(), {})
        shared = totals.setdefault(name, SharedWeights(f"the total of {name!r}"))
        return Work(lambda: shared.step([np.zeros_like(values[0])], values))

    return bridge.call(body, [tensor], [tf.TensorSpec(tensor.shape, tensor.dtype)], device="CPU")[0]
