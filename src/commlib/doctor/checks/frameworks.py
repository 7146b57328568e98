"""PyTorch, TensorFlow and JAX, and what each does to the CUDA plugin."""

from collections.abc import Iterator

from commlib.doctor import FRAMEWORKS
from commlib.doctor.checks import advice
from commlib.doctor.checks.advice import nccl_version
from commlib.doctor.checks.cuda import OLDEST_NCCL
from commlib.doctor.facts import (
    Cuda,
    CudaPlugin,
    FrameworkFacts,
    GpuDriverFacts,
    JaxDistributedFacts,
)
from commlib.doctor.findings import Finding, Status
from commlib.doctor.runner import ProbeFailure

# The conda package that has the CUDA variants, and the same from pip.
_CUDA_BUILDS = {
    "torch": ("pytorch", "install a build of PyTorch for CUDA {major}, as pytorch.org describes"),
    "tensorflow": ("tensorflow", 'pip install "tensorflow[and-cuda]"'),
    "jax": ("jaxlib", 'pip install "jax[cuda{major}]"'),
}


def check_framework(
    name: str,
    framework: FrameworkFacts | ProbeFailure | None,
    driver: GpuDriverFacts | ProbeFailure,
    plugin: CudaPlugin | ProbeFailure,
) -> Iterator[Finding]:
    check, title = f"frameworks.{name}", FRAMEWORKS[name]
    if framework is None:
        yield Finding(check, Status.NOTE, f"{title} is not installed", data={"installed": False})
        return
    if isinstance(framework, ProbeFailure):
        fix = f"if CUDA shows no error, upgrade {title}, install it again, or remove it"
        yield advice.failed(check, framework, fix)
        return

    cuda, devices = framework.cuda, framework.devices
    status, remedy = Status.OK, None
    summary = f"{title} {framework.version}, "
    summary += f"for CUDA {cuda}, sees {devices} GPU(s)" if cuda else "built without CUDA"
    if not isinstance(driver, ProbeFailure) and driver.devices and not devices:
        status, remedy = Status.WARNING, _how_to_install_cuda_build(name, driver.version)
        summary += f", but the driver sees {len(driver.devices)} GPU(s)"
        if cuda:
            remedy = f"it needs its CUDA libraries, in a version that the driver supports: {remedy}"
    data = {"installed": True, "version": framework.version, "cuda": cuda, "devices": devices}
    yield Finding(check, status, summary, fix=remedy, data=data)
    if framework.plugin and not isinstance(plugin, ProbeFailure) and plugin.facts:
        yield from _check_after_import(name, framework.plugin, plugin, plugin.facts)


def check_jax_distributed(facts: JaxDistributedFacts | ProbeFailure) -> Finding:
    check, fix = "frameworks.jax_distributed", "install JAX again, from conda-forge or PyPI"
    if isinstance(facts, ProbeFailure):
        return advice.failed(check, facts, fix)
    data = {"problem": facts.problem}
    if facts.problem is None:
        summary = "commlib.jax.distributed can carry XLA's CPU collectives"
        return Finding(check, Status.OK, summary, data=data)
    # Not a warning, since all else works, and most programs do not need it.
    return Finding(check, Status.NOTE, facts.problem, data=data)


def _how_to_install_cuda_build(name: str, driver: int) -> str:
    package, with_pip = _CUDA_BUILDS[name]
    major = min(max(driver // 1000, 12), 13)
    if advice.from_conda(package):
        return f'conda install "{package}=*=cuda*"'
    return with_pip.format(major=major)


def _check_after_import(
    name: str, after: CudaPlugin, alone: CudaPlugin, build: Cuda
) -> Iterator[Finding]:
    """Compare the plugin as it is after the framework's import with the plugin by itself."""
    title, nccl = FRAMEWORKS[name], after.facts.nccl if after.facts else None
    older = nccl is not None and nccl < build.nccl
    broken = nccl is None or (after.problem and not alone.problem)
    if not (older or broken):
        return
    details = after.loaded["libnccl"]
    if nccl is not None and older:
        broken = broken or nccl < OLDEST_NCCL
        summary = (
            f"{title} loads NCCL {nccl_version(nccl)}, which commlib then gets in place of "
            f"{nccl_version(build.nccl)}{' and cannot use' if broken else ''}"
        )
    else:
        summary = f"once {title} is imported, the CUDA plugin cannot be used: {after.problem}"
    fix = f"upgrade {title} or its NCCL package"
    if ours := alone.loaded["libnccl"]:
        fix += f", or give both commlib's: LD_PRELOAD={ours[0]}"
    data = {"framework": name, "version": None if nccl is None else nccl_version(nccl)}
    status = Status.ERROR if broken else Status.WARNING
    yield Finding("frameworks.nccl", status, summary, details=details, fix=fix, data=data)
