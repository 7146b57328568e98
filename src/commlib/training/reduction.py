"""Running a reduction: scaling, averaging, and fusing the small tensors of a group."""

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlib.communicator import Communicator
from commlib.training import integer_mean
from commlib.training.adasum import adasum
from commlib.training.device_ops import HOST, DeviceOps, Tensor, numpy_dtype
from commlib.training.servers import sums
from commlib.training.servers.client import ServerClient
from commlib.training.signatures import Spec

# On the CPU a larger tensor costs more to copy in and out than a call of its own does.
_FUSED_ON_ONE_HOST, _FUSED_BETWEEN_HOSTS = 4 << 10, 256 << 10


class ReduceOp(IntEnum):
    """The reductions, numbered as in Horovod."""

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


CORE_OPS = ("mean", "sum", None, "min", "max", "prod")


class Reduction(NamedTuple):
    op: ReduceOp
    prescale: float
    postscale: float
    device_ops: DeviceOps
    servers: ServerClient | None = None

    def check(self, specs: Sequence[Spec]) -> None:
        """Raise `TypeError` for a dtype that this reduction does not allow."""
        for name, dtype, _ in specs:
            if self.op == ReduceOp.Adasum and "float" not in dtype:
                raise TypeError(f"Adasum needs real floats, but {name or 'the tensor'} is {dtype}")
            if dtype == "bool" and (self.op == ReduceOp.Average or self[1:3] != (1, 1)):
                raise TypeError(f"{name or 'the tensor'} is bool, and cannot be averaged or scaled")

    def allreduce(self, comm: Communicator, x: Tensor, dtype: str, out: Tensor | None) -> Tensor:
        device_ops = self.device_ops
        if self.prescale != 1:
            x = device_ops.scaled(x, self.prescale, out=x if out is x else None)
            out = x if out is None and device_ops.is_mutable else out
        if self._is_integer_mean(dtype):
            return self._integer_allreduce(comm, x, dtype, out)
        if op := CORE_OPS[self.op]:
            x = self._combined(comm, device_ops, x, op, out)
        else:
            x = device_ops.from_host(adasum(comm, device_ops.to_host(x)), out)
        return self._postscaled(x)

    def _combined(
        self, comm: Communicator, device_ops: DeviceOps, x: Tensor, op: Any, out: Tensor | None
    ) -> Tensor:
        if self.servers and op in ("sum", "mean"):
            return sums.allreduce(self.servers, device_ops, x, op, out)
        return comm.allreduce(x, op, out=out)

    def reduce_scatter(self, comm: Communicator, x: Tensor, dtype: str) -> Tensor:
        if self.prescale != 1:
            x = self.device_ops.scaled(x, self.prescale)
        if not self._is_integer_mean(dtype):
            op: Any = CORE_OPS[self.op]
            return self._postscaled(comm.reduce_scatter(x, op))
        # A tensor with no dimensions is passed on, so that the communicator raises the error.
        totals = comm.reduce_scatter(self._limbs(x, dtype) if len(x.shape) else x)
        return self.device_ops.from_host(self._integer_mean(totals, dtype, comm.size))

    def _postscaled(self, x: Tensor) -> Tensor:
        return x if self.postscale == 1 else self.device_ops.scaled(x, self.postscale, out=x)

    def _is_integer_mean(self, dtype: str) -> bool:
        return self.op == ReduceOp.Average and integer_mean.is_integer(dtype)

    def _integer_allreduce(
        self, comm: Communicator, x: Tensor, dtype: str, out: Tensor | None
    ) -> Tensor:
        totals = self._combined(comm, HOST, self._limbs(x, dtype), "sum", None)
        return self.device_ops.from_host(self._integer_mean(totals, dtype, comm.size), out)

    def _limbs(self, x: Tensor, dtype: str) -> NDArray[np.int64]:
        values = self.device_ops.to_host(x).astype(np.int64)
        return np.stack(integer_mean.limbs(values, dtype), axis=-1)

    def _integer_mean(self, totals: NDArray[np.int64], dtype: str, ranks: int) -> NDArray[Any]:
        """Return the postscaled mean, rounded only once."""
        if self.postscale == 1:
            return np.asarray(integer_mean.mean(totals, dtype, ranks)).astype(dtype)
        total = totals @ np.array([2.0**32, 1.0][-totals.shape[-1] :])
        return np.asarray(np.trunc(total * self.postscale / ranks)).astype(dtype)

    def allreduce_group(
        self,
        comm: Communicator,
        tensors: Sequence[Tensor],
        specs: Sequence[Any],
        outs: Sequence[Tensor | None],
        threshold: int,
    ) -> list[Tensor]:
        results: list[Tensor] = [None] * len(tensors)
        for batch in self.batches(comm, specs, threshold):
            first, dtype = batch[0], specs[batch[0]][1]
            if len(batch) == 1:
                results[first] = self.allreduce(comm, tensors[first], dtype, outs[first])
                continue
            flat = self.device_ops.pack([tensors[i] for i in batch], self.prescale)
            out = flat if self.device_ops.is_mutable else None
            if self._is_integer_mean(dtype):
                flat, factor = self._integer_allreduce(comm, flat, dtype, out), 1.0
            else:
                flat = self._combined(comm, self.device_ops, flat, CORE_OPS[self.op], out)
                factor = self.postscale
            shapes, destinations = [specs[i][2] for i in batch], [outs[i] for i in batch]
            for i, part in zip(
                batch, self.device_ops.unpack(flat, shapes, factor, destinations), strict=True
            ):
                results[i] = part
        return results

    def batches(
        self, comm: Communicator, specs: Sequence[Any], threshold: int
    ) -> Iterator[list[int]]:
        """Yield the indices of the tensors to fuse into each call. Timing never affects them."""
        limit = threshold
        if self.op == ReduceOp.Adasum:
            limit = 0  # each tensor has weights of its own
        elif (
            self.device_ops.device == "cpu" and not self.servers
        ):  # where each call fills a pipeline
            one_host = comm.local_size == comm.size
            limit = min(limit, _FUSED_ON_ONE_HOST if one_host else _FUSED_BETWEEN_HOSTS)
        filling: dict[str, tuple[list[int], int]] = {}
        for index, (_, dtype, shape) in enumerate(specs):
            size = math.prod(shape) * numpy_dtype(dtype).itemsize
            if size >= limit:
                yield [index]
                continue
            batch, total = filling.get(dtype, ([], 0))
            if total + size > threshold:
                yield batch
                batch, total = [], 0
            batch.append(index)
            filling[dtype] = batch, total + size
        yield from (batch for batch, _ in filling.values())
