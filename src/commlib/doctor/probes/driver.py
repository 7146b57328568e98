"""Asks the NVIDIA driver itself, which works even in a build that has no CUDA plugin."""

import ctypes
from contextlib import suppress

from commlib.doctor.facts import GpuDriverFacts, GpuFacts
from commlib.doctor.probes.child import ProbeError, step
from commlib.doctor.probes.libraries import file_of

# CUresult and CUdevice_attribute, from cuda.h.
STUB_LIBRARY, NO_DEVICE = 34, 100
_COMPUTE_MODE, _MAJOR, _MINOR, _GPU_DIRECT_RDMA, _DMA_BUF = 20, 75, 76, 116, 124
_COMPUTE_MODES = {2: "prohibited", 3: "exclusive"}


def probe() -> GpuDriverFacts:
    step("loading libcuda.so.1")
    cuda = _open()
    if cuda is None:
        return GpuDriverFacts(path=None, version=0, error=0, error_name="", devices=[])
    path = file_of(cuda.cuInit) or cuda._name  # For a stub, the fix is often to remove this link.
    step(f"calling cuInit in {path}")
    error = cuda.cuInit(0)
    step(f"listing the devices with {path}")
    version, count = ctypes.c_int(), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    if not error:
        _call(cuda, "cuDeviceGetCount", ctypes.byref(count))
    return GpuDriverFacts(
        path=path,
        version=version.value,
        error=error,
        error_name=_error_name(cuda, error),
        devices=[_device(cuda, index) for index in range(count.value)],
    )


def _open() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        if not str(error).startswith("libcuda.so.1: cannot open shared object file: No such"):
            raise ProbeError(error) from None
    # The toolkit ships its stub under this name only. The runtime would never load it, but
    # a user who put it on the path expects it to be a driver.
    with suppress(OSError):
        stub = ctypes.CDLL("libcuda.so")
        if stub.cuInit(0) == STUB_LIBRARY:
            return stub
    return None


def _device(cuda: ctypes.CDLL, index: int) -> GpuFacts:
    handle, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    _call(cuda, "cuDeviceGet", ctypes.byref(handle), index)
    _call(cuda, "cuDeviceGetName", name, len(name), handle)

    def attribute(number: int) -> int:
        value = ctypes.c_int()  # Stays 0 if the driver is older than the attribute.
        cuda.cuDeviceGetAttribute(ctypes.byref(value), number, handle)
        return value.value

    return GpuFacts(
        index=index,
        name=name.value.decode(errors="replace"),
        capability=10 * attribute(_MAJOR) + attribute(_MINOR),
        compute_mode=_COMPUTE_MODES.get(attribute(_COMPUTE_MODE), "default"),
        gpudirect=bool(attribute(_GPU_DIRECT_RDMA)),
        dma_buf=bool(attribute(_DMA_BUF)),
    )


def _call(cuda: ctypes.CDLL, function: str, *arguments: object) -> None:
    if error := getattr(cuda, function)(*arguments):
        raise ProbeError(f"{function} returned {_error_name(cuda, error)}")


def _error_name(cuda: ctypes.CDLL, error: int) -> str:
    name = ctypes.c_char_p()
    cuda.cuGetErrorName(error, ctypes.byref(name))
    return f"{name.value.decode(errors='replace')} ({error})" if name.value else f"error {error}"
