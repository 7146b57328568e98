"""NDArrays as NumPy arrays, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlib.mxnet._compat import address_when_ready
from commlib.mxnet.framework import mx

Array = Any


class HostViews:
    """NumPy's views of some NDArrays, once MXNet's engine is done with them.

    An array that is not in ordinary host memory is copied there, and `write_back` returns it.
    """

    def __init__(
        self, tensors: Sequence[Array], *, writable: bool = False, names: Sequence[str] = ()
    ) -> None:
        if isinstance(tensors, mx.nd.NDArray):
            raise TypeError("tensors must be a list of NDArrays, not one NDArray")
        self.tensors = list(tensors)
        for index, tensor in enumerate(self.tensors):
            _check(tensor, names[index] if names else "tensor", writable)
        with mx.autograd.pause():
            self._on_host = [_on_host(x) for x in self.tensors]
        self.arrays = [_view(x, writable) for x in self._on_host]

    def write_back(self) -> None:
        with mx.autograd.pause():
            for tensor, copy in zip(self.tensors, self._on_host, strict=True):
                if copy is not tensor:
                    copy.copyto(tensor)


def to_host(tensor: Array) -> NDArray[Any]:
    """Return an array's values for reading, with no copy if it is dense and on the CPU."""
    return HostViews([tensor]).arrays[0] if tensor.stype == "default" else tensor.asnumpy()


def empty_like(tensor: Array, shape: tuple[int, ...] | None = None) -> Array:
    """Return a new array of the same class, dtype and context."""
    module = mx.np if isinstance(tensor, mx.np.ndarray) else mx.nd
    shape = tensor.shape if shape is None else shape
    return module.empty(shape, ctx=tensor.context, dtype=tensor.dtype)


def copy_like(tensor: Array, values: NDArray[Any]) -> Array:
    """Return `values` in a new array of the same class, dtype and context as `tensor`."""
    result = empty_like(tensor, values.shape)
    views = HostViews([result], writable=True)
    views.arrays[0][...] = values
    views.write_back()
    return result


def _check(tensor: Array, name: str, writable: bool) -> None:
    if not isinstance(tensor, mx.nd.NDArray):
        raise TypeError(f"{name} must be an MXNet NDArray, not {type(tensor).__name__}")
    if tensor.stype != "default":
        raise TypeError(f"{name} is sparse ({tensor.stype}), and only dense arrays can be sent")
    if writable and not tensor.writable:
        raise ValueError(f"{name} is read-only")


def _on_host(tensor: Array) -> Array:
    # MXNet cannot copy an empty array: it takes an extent of 0 for one that is unknown.
    is_usable = tensor.context.device_type == "cpu" or not tensor.size
    return tensor if is_usable else tensor.copyto(mx.cpu())


class _Memory:
    """Exposes an NDArray's memory to NumPy, and keeps the NDArray alive."""

    def __init__(self, owner: Array, address: int, writable: bool) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": owner.shape,
            "typestr": np.dtype(owner.dtype).str,
            "data": (address, not writable),
        }


def _view(tensor: Array, writable: bool) -> NDArray[Any]:
    """Return a view through MXNet's C API, since NumPy 1.23 imports DLPack as read-only."""
    if not tensor.size:
        return np.empty(tensor.shape, tensor.dtype)
    return np.asarray(_Memory(tensor, address_when_ready(tensor, writable), writable))
