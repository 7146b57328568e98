"""Temporary tensors for collectives. On the CPU they come from the pool that peers map."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from commlib.communicator.buffer_pool import pool


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """As `torch.empty`, but the storage may be one that cannot be resized."""
    memory = pool.take(math.prod(shape) * dtype.itemsize) if device.type == "cpu" else None
    if memory is None:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(memory).view(dtype).view(shape)


def new_empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    return empty(shape, like.dtype, like.device)
