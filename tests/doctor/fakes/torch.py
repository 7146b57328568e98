"""A CUDA build of PyTorch, as far as the doctor asks. Its tensors are NumPy arrays."""

import ctypes
import os
from types import SimpleNamespace

__version__ = "2.0"
version = SimpleNamespace(cuda=os.environ.get("TORCH_CUDA", "12.9") or None)
_count = int(os.environ.get("TORCH_GPUS", len(os.environ.get("GPUS", "").split())))
cuda = SimpleNamespace(is_available=lambda: _count > 0, device_count=lambda: _count)

if "TORCH_NCCL" in os.environ:
    ctypes.CDLL(os.environ["TORCH_NCCL"])


class Tensor:
    pass


def tensor(values, device):
    if device == "cpu":
        return values
    with open(f"device{os.environ['RANK']}", "w") as record:
        record.write(device)
    return values + (device == os.environ.get("FAULTY_DEVICE"))
