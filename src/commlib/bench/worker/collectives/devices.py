"""Where a benchmark's tensors are. They are written and checked on the host."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..protocol import DEVICES


@dataclass
class Buffer:
    host: NDArray[Any]
    #: What the library is given: `host` itself, a view of it, or a copy on a device.
    tensor: Any


class Arrays:
    """NumPy's, on the CPU."""

    name = "cpu"
    is_asynchronous = False

    def place(self, host: NDArray[Any]) -> Buffer:
        return Buffer(host, host)

    def upload(self, buffer: Buffer) -> None:
        pass

    def download(self, tensor: Any, host: NDArray[Any]) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Tensors(Arrays):
    """PyTorch's, on any device."""

    def __init__(self, kind: str, local_rank: int) -> None:
        self._torch = torch = importlib.import_module("torch")
        self.name, self.is_asynchronous = kind, kind != "cpu"
        if self.is_asynchronous:
            self._runtime = getattr(torch, kind)
            index = local_rank % count_devices(kind)
            self._runtime.set_device(index)
            self.name = f"{kind}:{index}"

    def place(self, host: NDArray[Any]) -> Buffer:
        return Buffer(host, self._view(host).to(self.name))

    def upload(self, buffer: Buffer) -> None:
        buffer.tensor.copy_(self._view(buffer.host))
        self.synchronize()

    def download(self, tensor: Any, host: NDArray[Any]) -> None:
        self._view(host).copy_(tensor)

    def synchronize(self) -> None:
        if self.is_asynchronous:
            self._runtime.synchronize()

    def _view(self, host: NDArray[Any]) -> Any:
        # Through integers, because `from_numpy` does not know bfloat16.
        integers = self._torch.from_numpy(host.view(np.dtype(f"i{host.itemsize}")))
        return integers.view(getattr(self._torch, host.dtype.name))


def count_devices(kind: str) -> int:
    """Return the number of accelerators of this kind, or raise if there is none."""
    try:
        importlib.import_module(DEVICES[kind])
    except ImportError as error:
        raise LookupError(f"the device {kind} is missing: its tensors need {error.name}") from None
    torch = importlib.import_module("torch")
    if not (count := int(getattr(torch, kind).device_count()) if hasattr(torch, kind) else 0):
        raise LookupError(f"the device {kind} is missing: PyTorch {torch.__version__} finds none")
    return count
