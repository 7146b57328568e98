"""Whether the kernels that were built can run on each GPU."""

from dataclasses import asdict

from commlib.doctor.checks.advice import capability, cuda_version
from commlib.doctor.facts import Cuda, GpuFacts
from commlib.doctor.findings import Finding, Status


def can_run(device: GpuFacts, build: Cuda, driver: int) -> bool:
    return device.compute_mode != "prohibited" and _code(device, build, driver) is not None


def check_device(device: GpuFacts, build: Cuda | None, driver: int) -> Finding:
    number = device.capability
    summary = f"GPU {device.index}, {device.name}, compute capability {capability(number)}"
    code = _code(device, build, driver) if build else None
    status, fix = Status.OK, None
    rebuild = f"build commlib with CUDAARCHS={number}"
    if device.compute_mode == "prohibited":
        status, summary = Status.WARNING, f"{summary}: its compute mode forbids all work"
        fix = "as root, set it with nvidia-smi --compute-mode=DEFAULT"
    elif build is None:
        pass
    elif code is not None:
        summary += f": runs {code}"
        if code.startswith("compute_"):
            status, summary = Status.NOTE, f"{summary}, which the driver compiles on first use"
            fix = f"to save that wait, {rebuild}"
    elif _ptx(number, build) is not None:
        status, summary = Status.ERROR, f"{summary}: there is only PTX, too new for the driver"
        fix = f"upgrade the driver to one for CUDA {cuda_version(build.runtime)}, or {rebuild}"
    else:
        status, summary = Status.ERROR, f"{summary}: this build has no code for it"
        fix = f"{rebuild} and a toolkit that supports it, or leave it out of CUDA_VISIBLE_DEVICES"
    data = {**asdict(device), "capability": capability(number), "code": code}
    return Finding("cuda.device", status, summary, fix=fix, data=data)


def _code(device: GpuFacts, build: Cuda, driver: int) -> str | None:
    """Return the code that the driver would pick for a device, as nvcc names it."""
    number = device.capability
    # Machine code also runs on later minor versions, but never on another major one.
    fitting = [each for each in build.architectures if number // 10 * 10 <= each <= number]
    if fitting:
        return f"sm_{max(fitting)}"
    # PTX runs on anything later. But minor version compatibility does not cover it: the driver
    # compiles it, and so must be as new as the toolkit.
    ptx = _ptx(number, build)
    return f"compute_{ptx}" if ptx is not None and driver >= build.runtime else None


def _ptx(number: int, build: Cuda) -> int | None:
    return max((each for each in build.ptx if each <= number), default=None)
