"""The dispatch behind every adapter's `push_pull`.

It is an allreduce, since that goes through the parameter servers whenever there are any.
"""

from collections.abc import Sequence
from typing import Any

from commlib.training import byteps, collectives, lossy
from commlib.training.casting import NoneCompressor
from commlib.training.compression import LossyCompressor
from commlib.training.device_ops import HOST, DeviceOps, Tensor
from commlib.training.operation import Operation
from commlib.training.process_sets import ProcessSet, global_process_set


class PushPull:
    """The checked arguments of one call, and the compression that they select.

    A lossy `compression` comes first, then the compressor that `declare` gave the name, and then
    any other `compression`. Only one of them applies.

    Attributes:
        compression: The one that applies.
        is_lossy: Whether it is a LossyCompressor, which the engine runs.
        cast: What the adapter applies to its own tensor, before and after the allreduce.
        key: The name under which a lossy compressor keeps the tensor's residuals.
    """

    def __init__(
        self,
        name: str | None,
        average: bool | None,
        priority: int,
        compression: Any,
        process_set: ProcessSet = global_process_set,
        op: int | None = None,
    ) -> None:
        self.name, self.priority, self.process_set = name, int(priority), process_set
        self.op = collectives.choose_op(op, average)
        lossy.check(compression, self.op)
        if not isinstance(compression, LossyCompressor):
            compression = byteps.declared_compressor(name) or compression
        elif not name:
            raise ValueError(f"push_pull needs a name, by which {compression} finds its residuals")
        self.compression, self.is_lossy = compression, isinstance(compression, LossyCompressor)
        self.cast = NoneCompressor if self.is_lossy else compression
        self.key = f"push_pull/{name}"

    def submit(
        self,
        tensors: Sequence[Tensor],
        outs: Sequence[Tensor] | None = None,
        device_ops: DeviceOps = HOST,
    ) -> Operation[list[Tensor]]:
        """Start the allreduce of a list of one tensor, to which `cast` has been applied."""
        return lossy.allreduce_for(self.compression, [self.key])(
            tensors,
            outs=outs,
            name=self.name,
            names=[""],
            op=self.op,
            priority=self.priority,
            process_set=self.process_set,
            device_ops=device_ops,
        )
