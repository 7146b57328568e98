"""Any tensor to a view of its memory, and a result back to the caller's type.

The compiled module handles plain NumPy arrays and PyTorch's plain CPU tensors itself, and calls
`adopt`, `restore` and `allocate` for the rest. A framework is imported only if one of its tensors
has been seen, here or on a scatter's root.
"""

import sys
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from commlib.communicator import devices
from commlib.communicator.dtypes import (
    BFLOAT16,
    check_numeric,
    code_of,
    is_opaque,
    may_hide_fields,
    numpy_bfloat16,
)


class Label(IntEnum):
    """The type in which a result goes back."""

    NUMPY = 0
    NUMPY_SCALAR = 1
    PYTHON_SCALAR = 2
    TORCH = 3
    TENSORFLOW = 4
    JAX = 5


class ForeignDeviceError(TypeError):
    """A tensor is on a device that only an external back end reaches."""


class View(NamedTuple):
    source: object  # a DLPack capsule, or a NumPy array
    label: Label
    dtype: int = -1  # the core's number for one that NumPy cannot export, and `source` lacks
    device: devices.Device | None = None  # for CUDA memory

    @property
    def is_mutable(self) -> bool:
        return self.label in (Label.NUMPY, Label.TORCH)


def adopt(obj: Any, name: str, writable: bool) -> View:
    """Return a view of the argument `name`."""
    view = _view(obj, name, writable)
    if writable and not view.is_mutable:
        raise TypeError(f"{name} cannot be written to, because {type(obj).__name__} is immutable")
    return view


def restore(array: NDArray[Any], is_bfloat16: bool, label: int) -> Any:
    """Return the memory of `array` as the type that `label` names."""
    if label == Label.TORCH:
        import torch

        tensor = torch.from_numpy(array.view(np.int16) if is_bfloat16 else array)
        return tensor.view(torch.bfloat16) if is_bfloat16 else tensor
    if label == Label.TENSORFLOW:
        import tensorflow as tf

        with tf.device("CPU"):
            if array.size:
                tensor = tf.experimental.dlpack.from_dlpack(array.__dlpack__())
            else:
                tensor = tf.constant(array)
            return tf.bitcast(tensor, tf.bfloat16) if is_bfloat16 else tensor
    if is_bfloat16:
        array = array.view(numpy_bfloat16())
    if label == Label.JAX:
        import jax

        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            raise TypeError(
                f"the result is {array.dtype}, which JAX holds only with jax_enable_x64"
            )
        return jax.device_put(array, jax.local_devices(backend="cpu")[0])
    if array.ndim or label == Label.NUMPY:
        return array
    return array[()] if label == Label.NUMPY_SCALAR else array.item()


def allocate(
    device: devices.Device | None, label: int, index: int, shape: tuple[int, ...], dtype: str
) -> Any:
    """Return a tensor for a result on cuda:`index`. A scatter may have only its root's `label`."""
    if device is not None:
        return device.empty(shape, dtype)
    if label == Label.TORCH:
        device = devices.TorchDevice(index)
        tensor = device.empty(shape, dtype)
        device.synchronize()  # the core does not know this stream
        return tensor
    if label == Label.TENSORFLOW:
        return devices.TensorFlowDevice.numbered(index).empty(shape, dtype)
    if label == Label.JAX:
        return devices.JaxDevice.numbered(index).empty(shape, dtype)
    raise TypeError("the root scatters a CUDA array of an unknown kind: pass one as x or out")


def _view(obj: Any, name: str, writable: bool) -> View:
    if isinstance(obj, np.ndarray):
        if (masked := sys.modules.get("numpy.ma")) and isinstance(obj, masked.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be lost")
        if writable and obj.dtype.names and may_hide_fields(obj):
            raise ValueError(
                f"{name} is a view of only some fields, and writing to it would change the "
                "others: receive into a copy, and assign that"
            )
        return _numpy_view(np.asarray(obj), name, Label.NUMPY)
    if (torch := sys.modules.get("torch")) and isinstance(obj, torch.Tensor):
        return _torch_view(torch, obj, name, writable)
    if (jax := sys.modules.get("jax")) and isinstance(obj, jax.Array):
        return _jax_view(jax, obj, name)
    if (tf := sys.modules.get("tensorflow")) and isinstance(obj, tf.Tensor):
        return _tensorflow_view(tf, obj, name)
    if tf and isinstance(obj, tf.Variable):
        return _tensorflow_view(tf, tf.convert_to_tensor(obj), name)
    if isinstance(obj, np.generic):
        return _numpy_view(np.asarray(obj), name, Label.NUMPY_SCALAR)
    if isinstance(obj, int | float | complex):
        return _numpy_view(np.asarray(obj), name, Label.PYTHON_SCALAR)
    if hasattr(obj, "__dlpack__"):
        return _dlpack_view(obj)
    try:
        memory = memoryview(obj)
    except TypeError:
        raise TypeError(
            f"{name} must be a NumPy, PyTorch, TensorFlow or JAX tensor, not {type(obj).__name__}"
        ) from None
    return _numpy_view(np.asarray(memory), name, Label.NUMPY)


def _dlpack_view(obj: Any) -> View:
    if not devices.is_cuda(obj):
        return View(obj.__dlpack__(), Label.NUMPY)
    device = devices.ArrayDevice(obj)
    return View(device.export(), Label.NUMPY, device=device)


def _numpy_view(array: NDArray[Any], name: str, label: Label) -> View:
    code = code_of(array.dtype, name)
    if is_opaque(array.dtype):
        return View(array.view(f"V{array.itemsize}"), label, code)
    if code != BFLOAT16:
        return View(array, label)
    bits = np.dtype(np.uint16).newbyteorder("=" if array.dtype.isnative else "S")
    return View(array.view(bits), label, code)


def check_torch(tensor: Any, name: str) -> None:
    check_numeric(str(tensor.dtype).removeprefix("torch."), name)
    if tensor.layout != sys.modules["torch"].strided or tensor.is_nested or tensor.is_meta:
        raise TypeError(f"{name} must be a dense tensor that has data, not a sparse or meta one")


def torch_bytes(tensor: Any) -> NDArray[np.uint8]:
    """Return a dense tensor's bytes, which share the memory of a contiguous CPU tensor."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided([dense.numel()], [1])
    data: NDArray[np.uint8] = flat.view(sys.modules["torch"].uint8).numpy()
    return data


def _torch_view(torch: Any, tensor: Any, name: str, writable: bool) -> View:
    check_torch(tensor, name)
    if not tensor.is_cpu and devices.is_foreign(tensor):
        raise ForeignDeviceError(f"{name} is on {tensor.device}, which commlib has no plugin for")
    if writable and not tensor.is_inference():
        # Or a backward pass that saved this tensor would use its new values silently.
        torch.autograd.graph.increment_version(tensor)
    tensor = tensor.detach()
    # DLPack knows neither lazy bit, and would export the memory with the wrong sign.
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise ValueError(f"{name} is lazily conjugated or negated, and cannot be written to")
        tensor = tensor.resolve_conj().resolve_neg()
    device = devices.TorchDevice(tensor.device.index) if tensor.is_cuda else None
    return View(torch.utils.dlpack.to_dlpack(tensor), Label.TORCH, device=device)


def _tensorflow_view(tf: Any, tensor: Any, name: str) -> View:
    check_numeric(tensor.dtype.name, name)
    if tf.is_symbolic_tensor(tensor):
        raise TypeError(f"{name} has no value yet: call the communicator outside tf.function")
    place = tensor.backing_device
    device = devices.TensorFlowDevice(place) if "GPU:" in place else None
    return View(tf.experimental.dlpack.to_dlpack(tensor), Label.TENSORFLOW, device=device)


def _jax_view(jax: Any, array: Any, name: str) -> View:
    if isinstance(array, jax.core.Tracer):
        raise TypeError(f"{name} has no value yet: call the communicator outside jit and grad")
    check_numeric(array.dtype.name, name)
    if not devices.is_cuda(array):
        return View(array.__dlpack__(), Label.JAX)
    device = devices.JaxDevice(*array.devices())
    return View(array.block_until_ready().__dlpack__(), Label.JAX, device=device)
