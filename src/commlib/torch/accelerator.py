"""The engine's DeviceOps for an accelerator that an external back end serves, such as ROCm."""

import functools
from collections.abc import Sequence

import torch

from commlib.torch._compat import accelerator_type
from commlib.torch.cuda import CudaOps
from commlib.training.device_ops import Shape, Tensor


class AcceleratorOps(CudaOps):
    """Its streams are like CUDA's, but PyTorch's kernels do the packing."""

    def __init__(self, where: torch.device) -> None:
        super().__init__(where, torch.get_device_module(where))
        self.device = where.type

    def pack(self, parts: Sequence[Tensor], factor: float) -> Tensor:
        flat = torch.cat([part.reshape(-1) for part in parts])
        return flat if factor == 1 else self.scaled(flat, factor, out=flat)

    def unpack(
        self, flat: Tensor, shapes: Sequence[Shape], factor: float, outs: Sequence[Tensor | None]
    ) -> list[Tensor]:
        parts = flat.split([torch.Size(shape).numel() for shape in shapes])
        return [
            self._assign(flat.new_empty(shape) if out is None else out, part.view(shape))
            if factor == 1
            else self.scaled(part.view(shape), factor, out=out)
            for part, shape, out in zip(parts, shapes, outs, strict=True)
        ]


@functools.cache
def accelerator_ops(where: torch.device) -> AcceleratorOps:
    return AcceleratorOps(where)


def current_accelerator_ops(index: int) -> AcceleratorOps | None:
    """Return None unless this process uses such a device. A negative index is the current one."""
    kind = accelerator_type()
    if kind == "cpu" or (kind == "cuda" and torch.version.hip is None):
        return None
    module = torch.get_device_module(kind)
    if index < 0 and not module.is_initialized():
        return None
    return accelerator_ops(torch.device(kind, module.current_device() if index < 0 else index))
