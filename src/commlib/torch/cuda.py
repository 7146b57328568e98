"""The engine's DeviceOps for PyTorch's CUDA tensors."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

from commlib import _core
from commlib.torch.arrays import dtype_name, from_array, to_array
from commlib.training.device_ops import DeviceOps, Shape, Tensor


class CudaOps(DeviceOps):
    """One GPU. Operations run on a stream of their own, and only `to_host` waits for it."""

    device = "cuda"

    def __init__(self, where: torch.device, module: Any = torch.cuda) -> None:
        self._where, self._module = where, module
        # Peers wait for these kernels, so they go ahead of the backward pass's.
        self._stream = self._module.Stream(where, priority=-1)

    def describe(self, x: Tensor) -> tuple[str, Shape]:
        return dtype_name(x.dtype), tuple(x.shape)

    def copy(self, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    def to_host(self, x: Tensor) -> NDArray[Any]:
        return to_array(x.cpu())

    def from_host(self, array: NDArray[Any], out: Tensor | None = None) -> Tensor:
        tensor = from_array(array)
        return tensor.to(self._where) if out is None else self._assign(out, tensor)

    def zeros(self, count: int, dtype: str) -> Tensor:
        return torch.zeros(count, dtype=getattr(torch, dtype), device=self._where)

    def scaled(self, x: Tensor, factor: float, out: Tensor = None) -> Tensor:
        out = x.new_empty(x.shape) if out is None else out
        if x.is_floating_point() or x.is_complex():
            with torch.inference_mode(out.is_inference()):
                return torch.mul(x, factor, out=out)
        return self._assign(out, (x.double() * factor).trunc_())

    def pack(self, parts: Sequence[Tensor], factor: float) -> Tensor:
        flat = parts[0].new_empty(sum(part.numel() for part in parts))
        _core.pack(parts, flat, factor)
        return flat

    def unpack(
        self, flat: Tensor, shapes: Sequence[Shape], factor: float, outs: Sequence[Tensor | None]
    ) -> list[Tensor]:
        pairs = zip(shapes, outs, strict=True)
        parts = [flat.new_empty(shape) if out is None else out for shape, out in pairs]
        _core.unpack(parts, flat, factor)
        return parts

    def record_event(self) -> object:
        return self._module.current_stream(self._where).record_event()

    @contextmanager
    def side_stream(self, event: object, tensors: Sequence[Tensor]) -> Iterator[None]:
        # The device first: leaving a stream makes a context on the device that was current before.
        with self._module.device(self._where), self._module.stream(self._stream):
            self.wait_event(event, tensors)
            yield

    def wait_event(self, event: object, tensors: Sequence[Tensor]) -> None:
        stream = self._module.current_stream(self._where)
        stream.wait_event(event)
        for tensor in tensors:
            # Otherwise the allocator would reuse its memory while this stream still uses it.
            if isinstance(tensor, torch.Tensor):
                tensor.record_stream(stream)

    def _assign(self, out: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        # The thread that runs an operation need not be in its caller's mode.
        with torch.inference_mode(out.is_inference()):
            return out.copy_(values)


@functools.cache
def cuda_ops(index: int) -> CudaOps:
    return CudaOps(torch.device("cuda", index))
