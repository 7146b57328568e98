"""CPU tensors as NumPy arrays and back, with no copy."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from commlib.training.device_ops import numpy_dtype


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Return a view. The tensor must be detached, and have no lazy conjugation or negation."""
    array: NDArray[Any]
    if tensor.dtype is torch.bfloat16:
        array = tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    else:
        array = tensor.numpy()
    return array


def from_array(array: NDArray[Any]) -> torch.Tensor:
    # NumPy has no kind of its own for bfloat16.
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
