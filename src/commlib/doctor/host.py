"""The kernel's facts about this host. Reading it calls no driver, so it needs no child process."""

import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_NVIDIA = "0x10de"
# NVIDIA also makes audio functions, bridges and NVSwitches.
_DISPLAY_CLASS = "0x03"
# Where NCCL looks for nvidia-peermem and its predecessor.
_PEER_MEMORY = (
    "sys/module/nvidia_peermem/version",
    "sys/kernel/mm/memory_peers/nv_mem/version",
    "sys/kernel/mm/memory_peers/nv_mem_nc/version",
)
_CAP_IPC_LOCK = 14


class HostFacts(NamedTuple):
    gpus: int
    """NVIDIA GPUs on the PCI bus, which show even with no driver."""
    nvidia_module: str | None
    """The version of the driver's kernel module."""
    peer_memory: bool
    kernel: tuple[int, ...]
    rdma_devices: list[str]
    locked_memory: int | None
    """In bytes, or None for no limit."""
    may_lock_more: bool


def read_host(root: Path = Path("/")) -> HostFacts:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    release = _read(root / "proc/sys/kernel/osrelease").replace("-", ".").split(".")
    capabilities = _read(root / "proc/self/status").partition("CapEff:")[2].split() or ["0"]
    return HostFacts(
        gpus=sum(
            _read(device / "vendor") == _NVIDIA
            and _read(device / "class").startswith(_DISPLAY_CLASS)
            for device in _entries(root / "sys/bus/pci/devices")
        ),
        nvidia_module=_read(root / "sys/module/nvidia/version") or None,
        peer_memory=any(os.path.exists(root / path) for path in _PEER_MEMORY),
        kernel=tuple(int(part) for part in release[:2] if part.isdecimal()),
        rdma_devices=[device.name for device in _entries(root / "sys/class/infiniband")],
        locked_memory=None if limit == resource.RLIM_INFINITY else limit,
        may_lock_more=bool(int(capabilities[0], 16) >> _CAP_IPC_LOCK & 1),
    )


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.iterdir())
    return []
