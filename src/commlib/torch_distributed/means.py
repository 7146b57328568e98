"""Means that the communicator does not take itself: of integers, and of sparse tensors."""

import torch
from torch import Tensor

from commlib.training import integer_mean


def is_integer(dtype: torch.dtype) -> bool:
    return integer_mean.is_integer(_name(dtype))


def to_limbs(x: Tensor) -> Tensor:
    """Return int64 terms, along a new last axis, whose sums cannot wrap around."""
    return torch.stack(integer_mean.limbs(x.to(torch.int64), _name(x.dtype)), -1)


def from_limbs(sums: Tensor, dtype: torch.dtype, size: int) -> Tensor:
    """Return the exact mean, rounded towards zero."""
    return integer_mean.mean(sums, _name(dtype), size).to(dtype)


def sparse_mean(indices: Tensor, values: Tensor, shape: torch.Size, size: int) -> Tensor:
    """Return the coalesced mean of all ranks' entries. No sum is held in a narrow dtype."""
    dtype = values.dtype
    if is_integer(dtype):
        terms = to_limbs(values)
        sums = _coalesced(indices, terms, (*shape, terms.shape[-1]))
        means = from_limbs(sums.values(), dtype, size)
    else:
        sums = _coalesced(indices, values.to(torch.promote_types(dtype, torch.float32)), shape)
        means = (sums.values() / size).to(dtype)
    return torch.sparse_coo_tensor(
        sums.indices(), means, shape, is_coalesced=True, check_invariants=False
    )


def _coalesced(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
