"""The results of the self-test's jobs."""

from collections.abc import Sequence
from dataclasses import asdict

from commlib.doctor import FRAMEWORKS
from commlib.doctor.checks.advice import failed
from commlib.doctor.facts import GpuFacts, SelfTestFacts
from commlib.doctor.findings import Finding, Status
from commlib.doctor.runner import ProbeFailure

_FIXES = {
    "shm": "a sandbox must allow memfd_create, Unix sockets and connections on 127.0.0.1",
    "tcp": "the loopback interface must be up, and a firewall must allow connections on it",
    "ucx": "unset any UCX_* variables, or set UCX_LOG_LEVEL=info to see what UCX tries",
}


def check_transport_test(transport: str, result: SelfTestFacts | ProbeFailure) -> Finding:
    check = f"self-test.{transport}"
    if isinstance(result, ProbeFailure):
        failure = result._replace(description=f"over {transport}, {result.description}")
        return failed(check, failure, _FIXES[transport])
    summary = f"two ranks get the right results over {result.transport}"
    return Finding(check, Status.OK, summary, data=asdict(result))


def place_ranks(devices: Sequence[GpuFacts]) -> list[int]:
    """Return a device for each of two ranks, or nothing if there is no room for both."""
    if len(devices) == 1 and devices[0].compute_mode != "exclusive":
        return [devices[0].index] * 2
    return [device.index for device in devices[:2]] if len(devices) > 1 else []


def check_cuda_test(
    framework: str, devices: list[int], result: SelfTestFacts | ProbeFailure
) -> Finding:
    shared = devices[0] == devices[1]
    where = f"GPU {devices[0]}" if shared else f"GPUs {devices[0]} and {devices[1]}"
    tensors = f"with {FRAMEWORKS[framework]} tensors on {where}"
    if isinstance(result, ProbeFailure):
        fix = (
            "see whether the GPUs have free memory, and run this again with NCCL_DEBUG=WARN; "
            "if NCCL_P2P_DISABLE=1 fixes it, PCI ACS or the IOMMU blocks peer access"
        )
        failure = result._replace(description=f"{tensors}, {result.description}")
        return failed("self-test.cuda", failure, fix)
    return Finding(
        "self-test.cuda",
        Status.OK,
        f"two ranks get the right results {tensors}",
        details=["NCCL was not tried: it needs a GPU for each rank"] if shared else [],
        data={"framework": framework, "devices": devices},
    )


def cuda_not_tried(has_room: bool) -> Finding:
    reason = (
        "no framework that was checked can use a GPU"
        if has_room
        else "the GPU allows only one process"
    )
    return Finding("self-test.cuda", Status.NOTE, f"CUDA tensors were not tried: {reason}")
