"""Temporary tensors for collectives. On the CPU they come from the pool that peers map."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from commlib.communicator.buffer_pool import pool


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """As `torch.empty`, but the storage may be one that cannot be resized."""
    pooled = _from_pool(shape, dtype, device)
    return torch.empty(shape, dtype=dtype, device=device) if pooled is None else pooled


def new_empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Likewise for `like.new_empty`, which a subclass of Tensor may override."""
    pooled = _from_pool(shape, like.dtype, like.device)
    return like.new_empty(shape) if pooled is None else pooled


def _from_pool(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor | None:
    memory = pool.take(math.prod(shape) * dtype.itemsize) if device.type == "cpu" else None
    return None if memory is None else torch.from_numpy(memory).view(dtype).view(shape)
