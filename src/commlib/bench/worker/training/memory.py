"""How much memory a rank holds."""

from __future__ import annotations

import ctypes
import gc
import mmap
from pathlib import Path

_PR_SET_THP_DISABLE = 41

_libc = ctypes.CDLL(None)


def host_bytes() -> int:
    """Return this process's private memory, and its share of what it maps with other ranks.

    The resident set would count a shared buffer once for each rank, and the libraries' code too.
    It serves only where the kernel tells nothing better: before Linux 5.3, and in gVisor.
    """
    gc.collect()
    _libc.malloc_trim(0)
    try:
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
        kib = {name: int(value) for name, value, _ in map(str.split, lines)}
        return (kib["Pss_Anon:"] + kib["Pss_Shmem:"]) << 10
    except (FileNotFoundError, KeyError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def use_small_pages() -> None:
    """With huge pages, memory would seem to come and go 2 MiB at a time."""
    _libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
