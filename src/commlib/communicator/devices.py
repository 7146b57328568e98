"""What a call on CUDA tensors needs from their framework: its stream, and memory for a result."""

import functools
import sys
from dataclasses import dataclass
from typing import Any, Protocol, Self

_DLPACK_CUDA = (2, 13)  # a device's memory, and managed memory
_DEFAULT_STREAM = 1  # in DLPack and the CUDA array interface, which both forbid 0


class Device(Protocol):
    """One GPU, as one framework sees it."""

    @property
    def index(self) -> int:
        """CUDA's number for it."""

    def stream(self) -> int | None:
        """Return the handle of the current stream. Without one, a call waits for the GPU."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        """Return a tensor in C order, whose memory nothing else shares."""


def is_cuda(array: Any) -> bool:
    """Return whether an object that has `__dlpack__` is in CUDA memory."""
    locate = getattr(array, "__dlpack_device__", None)
    return locate is not None and locate()[0] in _DLPACK_CUDA


def is_torch_gpu(x: Any) -> bool:
    """Return whether this is a PyTorch tensor on an accelerator of any kind."""
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(x, torch.Tensor) and not x.is_cpu and not x.is_meta)


def is_foreign(x: Any) -> bool:
    """Return whether it is on one that we have no plugin for. ROCm reports itself as CUDA."""
    return is_torch_gpu(x) and not (x.is_cuda and sys.modules["torch"].version.hip is None)


def is_on_gpu(x: Any) -> bool:
    """Return whether an argument of any framework is in CUDA memory."""
    if isinstance(place := getattr(x, "device", None), str):  # TensorFlow's
        return "GPU:" in getattr(x, "backing_device", place)
    return is_torch_gpu(x) if hasattr(x, "is_meta") else is_cuda(x)


@dataclass(frozen=True)
class TorchDevice:
    index: int

    def stream(self) -> int:
        import torch

        return int(torch.cuda.current_stream(self.index).cuda_stream)

    def synchronize(self) -> None:
        import torch

        torch.cuda.current_stream(self.index).synchronize()

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        import torch

        return torch.empty(shape, dtype=getattr(torch, dtype), device=f"cuda:{self.index}")


@dataclass(frozen=True)
class TensorFlowDevice:
    """TensorFlow hides its stream, but waits for it when it exports a tensor."""

    name: str

    @classmethod
    def numbered(cls, index: int) -> Self:
        return cls(f"GPU:{_tensorflow_gpus().index(index)}")

    @property
    def index(self) -> int:
        return _tensorflow_gpus()[int(self.name.rpartition(":")[2])]

    def stream(self) -> None:
        return None

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        import tensorflow as tf

        # It would fill these on the host.
        filled = {"int32": "float32", "uint32": "float32", "uint64": "float64"}.get(dtype, dtype)
        with tf.device(self.name):
            return tf.bitcast(tf.fill(tf.constant(shape, tf.int64), tf.zeros((), filled)), dtype)


@functools.cache  # they cannot change once a tensor exists
def _tensorflow_gpus() -> list[int]:
    """Return CUDA's number for each of TensorFlow's, which DLPack would pass off as CUDA's."""
    import tensorflow as tf

    every = tf.config.list_physical_devices("GPU")
    return [
        every.index(gpu)
        for gpu in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(gpu) or [None]
    ]


@dataclass(frozen=True)
class JaxDevice:
    """JAX hides its stream too, so each array is waited for before it is exported."""

    device: Any

    @classmethod
    def numbered(cls, index: int) -> Self:
        import jax

        local = {each.local_hardware_id: each for each in jax.local_devices(backend="gpu")}
        return cls(local[index])

    @property
    def index(self) -> int:
        return int(self.device.local_hardware_id)

    def stream(self) -> None:
        return None

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        import jax

        with jax.ensure_compile_time_eval():
            return jax.numpy.zeros(shape, dtype, device=self.device)


@dataclass(frozen=True)
class ArrayDevice:
    """That of any other DLPack producer, such as CuPy, through the standard protocols."""

    array: Any

    @property
    def index(self) -> int:
        return int(self.array.__dlpack_device__()[1])

    def stream(self) -> int | None:
        stream: int | None = getattr(self.array, "__cuda_array_interface__", {}).get("stream")
        return stream

    def export(self) -> object:
        """Return a DLPack capsule that is ready in the order of the call's stream."""
        return self.array.__dlpack__(stream=self.stream() or _DEFAULT_STREAM)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        if (cupy := sys.modules.get("cupy")) and isinstance(self.array, cupy.ndarray):
            with self.array.device:  # its `empty` takes no device
                return cupy.empty(shape, dtype)
        if not hasattr(self.array, "__array_namespace__"):
            kind = type(self.array).__name__
            raise TypeError(f"a {kind} has no __array_namespace__ to make the result: pass out")
        namespace = self.array.__array_namespace__()
        return namespace.empty(shape, dtype=getattr(namespace, dtype), device=self.array.device)
