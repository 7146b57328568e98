"""Checking the tensors that PyTorch passes, and viewing them as a collective needs them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from commlib.torch_distributed._compat import async_tensor_type

# Those in which a value whose bits are all ones is NaN.
_WITH_NAN = {
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64, torch.complex64, torch.complex128),
}


def listed(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def single(tensors: Tensor | Sequence[Tensor]) -> Tensor:
    """Undo the list around a tensor, which is left from when a process drove several devices."""
    found = listed(tensors)
    if len(found) != 1:
        raise ValueError(f"a call takes one tensor from each rank, not {len(found)}")
    return found[0]


def single_list(lists: Sequence[Any]) -> list[Tensor]:
    """Undo the list around a list of tensors, in the same way."""
    return list(lists[0] if len(lists) == 1 and not isinstance(lists[0], Tensor) else lists)


def plain_view(tensor: Tensor) -> Tensor:
    """Return a plain tensor over the same memory.

    Autograd does not see writes to it, just as it does not see those of Gloo and NCCL.
    """
    kind = type(tensor)
    if kind is not Tensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        if issubclass(kind, async_tensor_type()):
            return plain_view(tensor.wait())
        raise TypeError(f"a {kind.__name__} has no memory of its own: pass its data")
    if tensor.layout != torch.strided:
        raise TypeError("only all_reduce takes a sparse tensor, and only in the COO layout")
    return tensor.data


def sendable(tensor: Tensor) -> Tensor:
    """Return `plain_view`, for a call that does no arithmetic. 8-bit floats become bytes."""
    tensor = plain_view(tensor)
    is_float8 = tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1
    return tensor.view(torch.uint8) if is_float8 else tensor


def gpu_of(tensors: Sequence[Tensor]) -> torch.device | None:
    for tensor in tensors:
        if tensor.is_cuda:
            return tensor.device
    return None


def shows_abort(result: Tensor) -> bool:
    """Return whether a call that is aborted on the GPU leaves NaN in this result."""
    return result.dtype in _WITH_NAN and not result.is_sparse


def one_for_each_rank(parts: Sequence[Tensor], name: str, size: int, like: Tensor) -> None:
    if len(parts) != size:
        raise ValueError(f"{name} has {len(parts)} tensors, but the group has {size} ranks")
    for part in parts:
        if (part.dtype, part.device) != (like.dtype, like.device):
            raise TypeError(
                f"{name} holds {part.dtype} on {part.device}, "
                f"but the call is on {like.dtype} on {like.device}"
            )


def alike(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not tensors:
        raise ValueError("the call needs a tensor, but its list is empty")
    if len(tensors) > 1 and len({(x.dtype, x.shape, x.device) for x in tensors}) > 1:
        raise ValueError("the tensors of one call must have the same dtype, shape and device")
    return tensors


def has_elements(tensor: Tensor, name: str, count: int) -> None:
    if tensor.numel() != count:
        raise ValueError(f"{name} has {tensor.numel()} elements, but must have {count}")
