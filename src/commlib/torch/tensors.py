"""PyTorch's tensors as the engine takes them, and its results as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from commlib.communicator.devices import is_foreign
from commlib.torch.arrays import dtype_name, from_array, to_array
from commlib.torch.cuda import cuda_space
from commlib.torch.foreign import foreign_space
from commlib.training.spaces import HOST, Space, Tensor, check_dtype


def space_of(tensor: torch.Tensor, name: str | None = None) -> Space:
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
        return foreign_space(tensor.device)
    if tensor.is_cuda:
        return cuda_space(tensor.get_device())
    raise TypeError(f"{name} is on {tensor.device}, where it has no data to send")


def export(
    tensors: Sequence[torch.Tensor], name: str | None = None, in_place: bool = False
) -> tuple[list[Tensor], Space]:
    """Return views of tensors, which must be on one device, and their Space."""
    views: list[Tensor] = []
    space = HOST
    for tensor in tensors:
        here = space_of(tensor, name)
        if views and here is not space:
            raise ValueError(f"{name or 'the group'} holds tensors on more than one device")
        space = here
        if tensor.is_conj() or tensor.is_neg():
            if in_place:
                raise ValueError(
                    f"{name or 'the tensor'} is lazily conjugated or negated, "
                    "and cannot be written to"
                )
            tensor = tensor.resolve_conj().resolve_neg()
        if in_place and not tensor.is_inference():
            # Or a backward pass that saved this tensor would use its new values without a word.
            torch.autograd.graph.increment_version(tensor)
        if space is not HOST:
            views.append(tensor.detach())
        else:
            views.append(to_array(tensor.detach() if tensor.requires_grad else tensor))
    return views, space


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
