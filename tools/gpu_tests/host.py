"""What this host has: GPUs, packages and NCCL."""

import ctypes
import importlib.metadata
from pathlib import Path

# The driver's attributes for the major and the minor compute capability.
_CAPABILITY = (75, 76)
_NCCL_WHEELS = ("nvidia-nccl-cu13", "nvidia-nccl-cu12")
_PACKAGES = ("nanobind", "scikit-build-core", *_NCCL_WHEELS, "torch", "jax", "cupy-cuda13x")


class NoGpuError(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(f"there is no GPU: {reason}")


def gpu_architectures() -> list[str]:
    """Return a name such as sm_90 for each visible GPU, or raise `NoGpuError`."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise NoGpuError("NVIDIA's driver, libcuda.so.1, is not installed") from None

    def query(function: str, *arguments: int) -> int:
        if status := getattr(driver, function)(ctypes.byref(answer := ctypes.c_int()), *arguments):
            raise NoGpuError(f"{function} failed with CUDA error {status}")
        return answer.value

    if status := driver.cuInit(0):
        raise NoGpuError(f"cuInit failed with CUDA error {status}")
    devices = [query("cuDeviceGet", index) for index in range(query("cuDeviceGetCount"))]
    if not devices:
        raise NoGpuError("the driver lists no device")
    return [
        "sm_" + "".join(str(query("cuDeviceGetAttribute", part, device)) for part in _CAPABILITY)
        for device in devices
    ]


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def describe_packages() -> str:
    return ", ".join(f"{name} {version}" for name in _PACKAGES if (version := version_of(name)))


def nccl_wheel() -> Path | None:
    """Return the folder with the `include` and `lib` of NVIDIA's wheel, which PyTorch loads too."""
    for name in filter(version_of, _NCCL_WHEELS):
        folder = Path(str(importlib.metadata.distribution(name).locate_file("nvidia/nccl")))
        if (folder / "include/nccl.h").exists():
            return folder
    return None
