"""RDMA ports, and what RDMA needs of the host."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from commlib.doctor.facts import GpuFacts, Port, Ucx, UcxPlugin
from commlib.doctor.findings import Finding, Status
from commlib.doctor.host import HostFacts
from commlib.doctor.runner import ProbeFailure

# The first Linux that registers a dma-buf with an RDMA device.
_DMA_BUF_KERNEL = (5, 12)


def check_rdma(
    plugin: UcxPlugin | ProbeFailure, gpus: Sequence[GpuFacts], host: HostFacts
) -> Iterator[Finding]:
    ucx = None if isinstance(plugin, ProbeFailure) else plugin.facts
    ports = ucx.ports if ucx else []
    present = bool(ports or host.rdma_devices)
    if ucx and ports:
        yield from (_check_port(port, ucx) for port in ports)
        if ucx.chosen is None and any(port.state == "active" for port in ports):
            summary = "UCX_NET_DEVICES names no active port, so TCP is used between hosts"
            fix = "unset UCX_NET_DEVICES, or name one of the active ports above"
            yield Finding("rdma.choice", Status.WARNING, summary, fix=fix)
    else:
        yield _check_devices(host.rdma_devices, has_plugin=ucx is not None)
    if present and gpus:
        yield _check_gpudirect(gpus, host)
    yield _check_locked_memory(host, matters=present)


def _check_devices(names: list[str], has_plugin: bool) -> Finding:
    check, data, listed = "rdma.devices", {"devices": names}, ", ".join(names)
    if not names:
        return Finding(check, Status.NOTE, "no RDMA device; TCP is used between hosts", data=data)
    if not has_plugin:
        summary = f"the kernel has {listed}; using them needs the UCX plugin"
        return Finding(check, Status.NOTE, summary, data=data)
    fix = (
        "give this user or container the files in /dev/infiniband (as root: modprobe ib_uverbs), "
        "and install rdma-core's provider for the card"
    )
    summary = f"the kernel has {listed}, but rdma-core finds no port"
    return Finding(check, Status.WARNING, summary, fix=fix, data=data)


def _check_port(port: Port, ucx: Ucx) -> Finding:
    name = f"{port.device}:{port.port}"
    chosen = name == ucx.chosen
    words = [f"{name} is {port.state}", port.link]
    status, fix = Status.OK, None
    if port.state == "active":
        words.append(f"{port.gbps:g} Gbit/s")
        if port.subnet:
            words.append(f"subnet {port.subnet}")
    else:
        # Cards often have a second port that was never cabled.
        spare = any(each.state == "active" for each in ucx.ports)
        status = Status.NOTE if spare else Status.WARNING
        if port.link != "InfiniBand":
            fix = "check the cable, and bring its network interface up (rdma link names it)"
        elif port.state == "down":
            fix = "check the cable and the switch"
        else:
            fix = "start a subnet manager, such as opensm, on the fabric"
    if port.numa_node >= 0:
        words.append(f"NUMA node {port.numa_node}")
    if chosen:
        words.append("chosen for this process")
    return Finding(
        "rdma.port", status, ", ".join(words), fix=fix, data={**asdict(port), "chosen": chosen}
    )


def _check_gpudirect(gpus: Sequence[GpuFacts], host: HostFacts) -> Finding:
    capable = [gpu for gpu in gpus if gpu.gpudirect]
    details = [f"GPU {gpu.index} does not support it" for gpu in gpus if gpu not in capable]
    status, through, fix = Status.OK, None, None
    if not capable:
        status = Status.NOTE
    elif host.peer_memory:
        through = "nvidia-peermem"
    elif host.kernel >= _DMA_BUF_KERNEL and all(gpu.dma_buf for gpu in capable):
        through = "DMA-BUF"
    else:
        status = Status.WARNING
        fix = (
            "as root: modprobe nvidia-peermem; or, for DMA-BUF, use NVIDIA's open kernel module "
            "on Linux 5.12 or later"
        )
    summary = (
        f"GPUDirect RDMA is offered through {through}"
        if through
        else "no GPUDirect RDMA, so NCCL copies through host memory between hosts"
    )
    data = {"through": through}
    return Finding("rdma.gpudirect", status, summary, details=details, fix=fix, data=data)


def _check_locked_memory(host: HostFacts, matters: bool) -> Finding:
    check, limit = "rdma.locked_memory", host.locked_memory
    data = {"bytes": limit}
    if limit is None:
        return Finding(check, Status.OK, "locked memory is unlimited", data=data)
    summary = f"locked memory is limited to {limit // 1024} KiB"
    if host.may_lock_more:
        return Finding(check, Status.OK, f"{summary}, but CAP_IPC_LOCK lifts that", data=data)
    if not matters:
        return Finding(check, Status.NOTE, f"{summary}, which matters only for RDMA", data=data)
    fix = (
        "ulimit -l unlimited; if that is refused, set `* - memlock unlimited` in "
        "/etc/security/limits.conf, LimitMEMLOCK=infinity for the scheduler's service, or "
        "--ulimit memlock=-1 for a container"
    )
    summary += ", and RDMA fails once it has registered that much"
    return Finding(check, Status.WARNING, summary, fix=fix, data=data)
