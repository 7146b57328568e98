"""For the tests marked `gpu`: whether there is one, and which one a rank takes."""

import os

import pytest

from commlib import _core
from commlib.bench.worker.sharing import share_gpu


def require_gpu() -> None:
    """Skip the test unless the CUDA plugin works. Under `scripts/test-gpu`, fail it."""
    _, problem = _core.check_plugin("cuda")
    if problem and os.environ.get("TEST_NEEDS_GPU"):
        pytest.fail(f"the CUDA plugin: {problem}", pytrace=False)
    if problem:
        pytest.skip(f"the CUDA plugin: {problem}")


def require_torch_gpu() -> None:
    require_gpu()
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no CUDA build of torch is installed")


def take_gpu(rank: int, size: int, devices: int) -> int:
    """On a rank, before NCCL starts: return its GPU's index. NCCL runs even if there are few."""
    if size > devices:
        share_gpu()
    return rank % devices


def take_torch_gpu(rank: int, size: int):
    """The same, and make it PyTorch's current device, which is returned."""
    import torch

    device = torch.device("cuda", take_gpu(rank, size, torch.cuda.device_count()))
    torch.cuda.set_device(device)
    return device
