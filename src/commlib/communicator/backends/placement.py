"""The tensor operations that an external back end's call needs, on the host or on a device."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlib.communicator import dtypes, tensors
from commlib.communicator.backends.interface import Flat


def _as_sent(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Numbers are sent in this machine's byte order, and opaque elements as they are."""
    return dtype if dtype.isnative or dtypes.is_opaque(dtype) else dtype.newbyteorder()


class HostPlacement:
    """Any framework's tensors in the host's memory, seen as NumPy arrays."""

    kind = "cpu"

    def placeholder(self, x: Any) -> Any:
        """Return what the core can check in the place of an argument."""
        return x

    def view(self, x: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(x, torch.Tensor):
            x = x.detach().resolve_conj().resolve_neg()
            if x.dtype == torch.bfloat16:
                return x.view(torch.int16).numpy().view(dtypes.numpy_bfloat16())
        elif hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
            return np.from_dlpack(x)
        elif isinstance(x, bytes):
            x = memoryview(x)
        return np.asarray(x)

    def is_dense(self, view: Any) -> bool:
        is_as_sent = view.dtype == _as_sent(view.dtype)
        return bool(view.flags.c_contiguous and view.flags.aligned and is_as_sent)

    def empty(self, count: int, like: Any) -> Flat:
        return np.empty(count, _as_sent(like.dtype))

    def empty_float32(self, count: int) -> Flat:
        return np.empty(count, np.float32)

    def as_bytes(self, flat: Flat) -> Flat:
        return flat.view(np.uint8)

    def new_result(self, blank: NDArray[Any]) -> Any:
        """Return a view of a new result, given the array that the core has made for it."""
        return blank

    def to_caller(self, view: Any, label: int) -> Any:
        """Return a new result in the caller's type."""
        is_bfloat16 = view.dtype.name == "bfloat16"
        return tensors.restore(view.view(np.uint16) if is_bfloat16 else view, is_bfloat16, label)

    def ordered(self) -> AbstractContextManager[None]:
        """Wait for the caller's queued work on entry, and for this call's on exit."""
        return nullcontext()


class DevicePlacement(HostPlacement):
    """PyTorch's tensors on one device. It is made on the caller's thread, and used on any."""

    def __init__(self, where: Any) -> None:
        self._torch, self._where = sys.modules["torch"], where
        self.kind = where.type
        self._module = self._torch.get_device_module(where)
        self._stream = self._module.current_stream(where)
        self._ready = self._stream.record_event()

    def placeholder(self, x: Any) -> Any:
        if x is None:
            return None
        if getattr(x, "device", None) != self._where:
            raise TypeError(f"x and out must both be on {self._where}")
        tensors.check_torch(x, "the tensor")
        # Its pages are never touched, and so cost nothing.
        return self._torch.empty(x.shape, dtype=x.dtype, device="cpu")

    def view(self, x: Any) -> Any:
        return x.detach()

    def is_dense(self, view: Any) -> bool:
        return bool(view.is_contiguous() and not view.is_conj() and not view.is_neg())

    def empty(self, count: int, like: Any) -> Flat:
        return like.new_empty(count)

    def empty_float32(self, count: int) -> Flat:
        return self._torch.empty(count, dtype=self._torch.float32, device=self._where)

    def as_bytes(self, flat: Flat) -> Flat:
        return flat.view(self._torch.uint8) if len(flat) else flat.new_empty(0).byte()

    def new_result(self, blank: NDArray[Any]) -> Any:
        dtype = getattr(self._torch, blank.dtype.name)
        with self._torch.inference_mode(False):
            return self._torch.empty(blank.shape, dtype=dtype, device=self._where)

    def to_caller(self, view: Any, label: int) -> Any:
        view.record_stream(self._stream)
        return view

    @contextmanager
    def ordered(self) -> Iterator[None]:
        self._ready.synchronize()
        # Inference mode may write to any tensor, whichever mode its maker was in.
        with self._module.device(self._where), self._torch.inference_mode():
            yield
            self._module.current_stream(self._where).synchronize()
