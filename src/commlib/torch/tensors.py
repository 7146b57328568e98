"""PyTorch's tensors as the engine takes them, and its results as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from commlib.communicator.devices import is_foreign
from commlib.torch.accelerator import accelerator_ops
from commlib.torch.arrays import dtype_name, from_array, to_array
from commlib.torch.cuda import cuda_ops
from commlib.training.device_ops import HOST, DeviceOps, Tensor, check_dtype


def device_ops_of(tensor: torch.Tensor, name: str | None = None) -> DeviceOps:
    """Return where a tensor is, or raise if it cannot be sent."""
    name = name or "the tensor"
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be dense: a sparse one needs sparse_allreduce_async")
    check_dtype(dtype_name(tensor.dtype), name)
    if tensor.is_cpu:
        return HOST
    if is_foreign(tensor):
        return accelerator_ops(tensor.device)
    if tensor.is_cuda:
        return cuda_ops(tensor.get_device())
    raise TypeError(f"{name} is on {tensor.device}, where it has no data to send")


def export(
    tensors: Sequence[torch.Tensor], name: str | None = None, in_place: bool = False
) -> tuple[list[Tensor], DeviceOps]:
    """Return views of tensors, which must be on one device, and their DeviceOps."""
    views: list[Tensor] = []
    device_ops = HOST
    for tensor in tensors:
        here = device_ops_of(tensor, name)
        if views and here is not device_ops:
            raise ValueError(f"{name or 'the group'} holds tensors on more than one device")
        device_ops = here
        if tensor.is_conj() or tensor.is_neg():
            if in_place:
                raise ValueError(
                    f"{name or 'the tensor'} is lazily conjugated or negated, "
                    "and cannot be written to"
                )
            tensor = tensor.resolve_conj().resolve_neg()
        if in_place and not tensor.is_inference():
            # Otherwise a backward pass that saved this tensor would silently use its new values.
            torch.autograd.graph.increment_version(tensor)
        if device_ops is not HOST:
            views.append(tensor.detach())
        else:
            views.append(to_array(tensor.detach() if tensor.requires_grad else tensor))
    return views, device_ops


def to_host(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a tensor's values for reading, with no copy if it is on the CPU."""
    return to_array(tensor.detach().cpu().resolve_conj().resolve_neg())


def restore(result: Any) -> torch.Tensor:
    return from_array(result) if isinstance(result, np.ndarray) else result


def as_group(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    # A tensor is iterable too, and would pass for the group of its rows.
    if isinstance(tensors, torch.Tensor):
        raise TypeError("tensors must be a list of tensors, not a single tensor")
    return list(tensors)
