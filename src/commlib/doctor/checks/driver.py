"""The NVIDIA driver, whether or not this build can use it."""

import os

from commlib.doctor.checks.advice import cuda_version, failed
from commlib.doctor.facts import GpuDriverFacts, GpuFacts
from commlib.doctor.findings import Finding, Status
from commlib.doctor.host import HostFacts
from commlib.doctor.probes.driver import NO_DEVICE, STUB_LIBRARY
from commlib.doctor.runner import ProbeFailure

_INSTALL = "install the NVIDIA driver (a container also needs --gpus all)"
_REPAIR = "see what nvidia-smi and dmesg say; reboot, or install the NVIDIA driver again"
# By what cuInit returned.
_CAUSES = {
    101: (
        "CUDA_VISIBLE_DEVICES is not a valid list of devices",
        "name each device in it once, as nvidia-smi -L lists them",
    ),
    802: (
        "a service that the driver needs is not running",
        "on a host with NVSwitch, start nvidia-fabricmanager, in the driver's version",
    ),
    803: (
        "libcuda and the kernel module have different versions",
        "reboot if the driver was upgraded; otherwise take this libcuda off the library path",
    ),
    804: (
        "this libcuda is for forward compatibility, which this GPU does not support",
        "remove the cuda-compat package, or take its folder off the library path",
    ),
}


def devices_of(driver: GpuDriverFacts | ProbeFailure) -> list[GpuFacts]:
    return [] if isinstance(driver, ProbeFailure) else driver.devices


def check_driver(driver: GpuDriverFacts | ProbeFailure, host: HostFacts) -> Finding:
    if isinstance(driver, ProbeFailure):
        return failed("cuda.driver", driver, _REPAIR)
    status, summary, fix = _diagnose(driver, host)
    details = [f"library {driver.path}"] if driver.path else []
    if host.nvidia_module:
        details.append(f"kernel module {host.nvidia_module}")
    data = {
        "path": driver.path,
        "cuda": cuda_version(driver.version) if driver.version else None,
        "error": driver.error,
        "kernel_module": host.nvidia_module,
    }
    return Finding("cuda.driver", status, summary, details=details, fix=fix, data=data)


def _diagnose(driver: GpuDriverFacts, host: HostFacts) -> tuple[Status, str, str | None]:
    if driver.path is None:
        if host.gpus:
            return Status.WARNING, f"no NVIDIA driver for this host's {host.gpus} GPU(s)", _INSTALL
        return Status.NOTE, "no NVIDIA driver (libcuda.so.1)", f"to use a GPU, {_INSTALL}"
    if driver.error == STUB_LIBRARY:
        summary = "libcuda is the CUDA toolkit's stub, which is only for linking"
        fix = f"take {os.path.dirname(driver.path)} out of LD_LIBRARY_PATH, or remove that file"
        if host.nvidia_module:
            return Status.ERROR, f"{summary}, and is found instead of the driver", fix
        return Status.WARNING, summary, f"{fix}; then {_INSTALL}"
    if driver.error not in (0, NO_DEVICE):
        cause, fix = _CAUSES.get(driver.error, ("the driver does not start", _REPAIR))
        return Status.ERROR, f"{cause}: cuInit returned {driver.error_name}", fix
    summary = f"the driver supports CUDA {cuda_version(driver.version)}"
    if driver.devices:
        return Status.OK, summary, None
    summary += ", but no device is visible"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        fix = "unset CUDA_VISIBLE_DEVICES, or name devices that nvidia-smi -L lists"
        return Status.WARNING, f"{summary} with CUDA_VISIBLE_DEVICES={visible!r}", fix
    fix = "see whether nvidia-smi lists one; ask the scheduler or the container runtime for a GPU"
    return Status.WARNING, summary, fix
