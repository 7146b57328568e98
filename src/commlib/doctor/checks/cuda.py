"""The CUDA plugin, with the runtime and the NCCL that it loads."""

from collections.abc import Iterator

from commlib.doctor.checks import advice
from commlib.doctor.checks.advice import capability, cuda_version, nccl_version
from commlib.doctor.checks.devices import can_run, check_device
from commlib.doctor.checks.driver import check_driver, devices_of
from commlib.doctor.facts import Cuda, CudaPlugin, GpuDriverFacts, GpuFacts
from commlib.doctor.findings import Finding, Status, healthy
from commlib.doctor.host import HostFacts
from commlib.doctor.runner import ProbeFailure

OLDEST_NCCL = 21800
# The first Linux driver of each CUDA major version.
_DRIVER_BRANCHES = {12: 525, 13: 580}


def usable_devices(
    driver: GpuDriverFacts | ProbeFailure, plugin: CudaPlugin | ProbeFailure
) -> list[GpuFacts]:
    if isinstance(driver, ProbeFailure) or isinstance(plugin, ProbeFailure):
        return []
    if plugin.problem or (build := plugin.facts) is None:
        return []
    return [device for device in driver.devices if can_run(device, build, driver.version)]


def check_cuda(
    driver: GpuDriverFacts | ProbeFailure, plugin: CudaPlugin | ProbeFailure, host: HostFacts
) -> Iterator[Finding]:
    version = 0 if isinstance(driver, ProbeFailure) else driver.version
    build = None if isinstance(plugin, ProbeFailure) else plugin.facts
    devices = devices_of(driver)
    parts = [_check_runtime(build, version), _check_nccl(build)] if build else []
    yield check_driver(driver, host)
    yield _check_plugin(plugin, bool(devices or host.gpus), not (devices and healthy(parts)))
    yield from parts
    for device in devices:
        yield check_device(device, build, version)


def _check_plugin(plugin: CudaPlugin | ProbeFailure, has_gpu: bool, explained: bool) -> Finding:
    """`explained`: another finding says why the plugin cannot work, and how serious that is."""
    check, repair = "cuda.plugin", advice.how_to_repair_plugin("cuda")
    if isinstance(plugin, ProbeFailure):
        return advice.failed(check, plugin, f"first fix the driver; then, {repair}")
    build, problem = plugin.facts, plugin.problem
    data: dict[str, object] = {"installed": plugin.installed, "problem": problem}
    if not plugin.installed:
        summary, fix = "this build has no CUDA plugin", advice.how_to_install_plugin("cuda")
        if has_gpu:
            summary += ", so it cannot use this host's GPUs"
            return Finding(check, Status.WARNING, summary, fix=fix, data=data)
        return Finding(check, Status.NOTE, summary, data=data)
    if build is None:
        summary = f"the CUDA plugin does not load: {problem}"
        return Finding(check, Status.ERROR, summary, fix=repair, data=data)

    machine = [capability(each) for each in sorted(build.architectures)]
    ptx = [capability(each) for each in sorted(build.ptx)]
    kinds = {"machine code": machine, "PTX": ptx}
    details = [f"{kind} for {', '.join(targets)}" for kind, targets in kinds.items() if targets]
    data |= {"architectures": machine, "ptx": ptx}
    status, summary = Status.OK, "the CUDA plugin loads"
    if problem:
        status = Status.NOTE if explained else Status.ERROR
        summary += f", but cannot work here: {problem}"
    remedy = repair if status is Status.ERROR else None
    return Finding(check, status, summary, details=details, fix=remedy, data=data)


def _check_runtime(build: Cuda, driver: int) -> Finding:
    runtime = build.runtime
    major = runtime // 1000
    status, summary, fix = Status.OK, f"CUDA runtime {cuda_version(runtime)}", None
    if 0 < driver < 1000 * major:
        status = Status.ERROR
        summary += f" is too new for the driver, which supports CUDA {cuda_version(driver)}"
        branch = _DRIVER_BRANCHES.get(major, f"one for CUDA {major}")
        fix = f"upgrade the driver to {branch} or later"
        if (older := driver // 1000) in _DRIVER_BRANCHES:
            fix += f', or use a build for CUDA {older}: conda install "commlib=*=cuda{older}*"'
    elif 0 < driver < runtime:
        summary += ", on an older driver by minor version compatibility"
    return Finding(
        "cuda.runtime", status, summary, fix=fix, data={"version": cuda_version(runtime)}
    )


def _check_nccl(build: Cuda) -> Finding:
    found, built = nccl_version(build.nccl), nccl_version(build.nccl_built)
    status, summary, fix = Status.OK, f"NCCL {found} (built with {built})", None
    if build.nccl < build.nccl_built:
        status, fix = Status.NOTE, f"install NCCL {built}, and take older ones off the library path"
    if build.nccl < OLDEST_NCCL:
        status = Status.ERROR
        summary += f" is too old: commlib needs {nccl_version(OLDEST_NCCL)} or later"
    return Finding("cuda.nccl", status, summary, fix=fix, data={"version": found, "built": built})
