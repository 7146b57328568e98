"""For tests of the memory that peers map: what the kernel shows of it, and each call's data."""

import mmap
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import DEADLINE, assert_same, call, reduced, sample

from commlib import _core

MEMFD = "/memfd:commlib-arrays"
CALLS_TO_PROMOTE = 32
SMALLEST = 128 << 10  # of the tensors that every call uses directly
CALLS = (
    *("allreduce", "reduce", "reduce_scatter", "broadcast"),
    *("allgather", "gather", "scatter", "alltoall", "send"),
)


def mappings():
    """Return the addresses at which this process maps its own arrays or its peers'."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if MEMFD in line)
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def addresses(x):
    start = x.ctypes.data if isinstance(x, np.ndarray) else x.data_ptr()
    return range(start, start + x.nbytes)


def overlap(a, b):
    return range(max(a.start, b.start), min(a.stop, b.stop))


def whole_pages(x):
    span, page = addresses(x), mmap.PAGESIZE
    return range(-(-span.start // page) * page, span.stop // page * page)


def mappable_bytes(x):
    """Return how much of a contiguous tensor is in memory that peers can map."""
    return sum(len(overlap(addresses(x), mapping)) for mapping in mappings())


def allocated_bytes():
    """Return the memory that the kernel holds for this process's memfds of arrays."""
    blocks = 0
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            blocks += link.stat().st_blocks if os.readlink(link).startswith(MEMFD) else 0
    return 512 * blocks


def promoted_bytes():
    return _core.mapped_bytes()[0]


def direct_bytes():
    return _core.mapped_bytes()[1]


def use(comm, x, times=CALLS_TO_PROMOTE):
    """Make collectives that leave `x` as it is, if it is the same on all ranks."""
    for _ in range(times):
        comm.allreduce(x, "max", out=x)
    return x


class Case(NamedTuple):
    """One rank's part in a call. "send" goes around a ring, and `root` is its step."""

    name: str
    x: np.ndarray | None
    """The input, if this rank has one."""
    expected: np.ndarray | None
    """NumPy's result, if this rank gets one."""
    arguments: dict
    own_row: int | None = None
    """The row of `out` at which `x` may lie, for a call in place."""

    @classmethod
    def of(cls, comm, name, rows, dtype="int32", *, root=0, op="sum", row=(), uneven=None, seed=0):
        """`uneven` seeds other numbers of rows for each rank, where the call allows them."""
        size, rank, at_root = comm.size, comm.rank, comm.rank == root
        # The rows that each rank sends to each, in an alltoall.
        table = np.array([[len(part) for part in np.array_split(np.empty((rows, 0)), size)]] * size)
        if uneven is not None and name in ("allgather", "gather", "alltoall"):
            rng = np.random.default_rng(uneven)
            table = rng.integers(0, 2 * table + 1) * (rng.random((size, 1)) > 0.15)
        inputs = [sample((table[r].sum(), *row), dtype, r, seed) for r in range(size)]
        x = inputs[rank]
        if name in ("allreduce", "reduce", "reduce_scatter"):
            total = reduced(inputs, op)
            if name == "reduce":
                return cls(name, x, total if at_root else None, {"op": op, "root": root}, 0)
            if name == "allreduce":
                return cls(name, x, total, {"op": op}, 0)
            return cls(name, x, np.array_split(total, size)[rank], {"op": op})
        if name in ("allgather", "gather"):
            joined, before = np.concatenate(inputs), int(table[:rank].sum())
            if name == "allgather":
                return cls(name, x, joined, {}, before)
            return cls(name, x, joined if at_root else None, {"root": root}, before)
        if name == "broadcast":
            return cls(name, *((x, None) if at_root else (None, inputs[root])), {"root": root})
        if name == "scatter":
            share = np.array_split(inputs[root], size)[rank]
            return cls(name, x if at_root else None, share, {"root": root})
        if name == "alltoall":
            parts = [np.split(inputs[r], table[r].cumsum())[rank] for r in range(size)]
            splits = {} if uneven is None else {"splits": table[rank].tolist()}
            return cls(name, x, np.concatenate(parts), splits)
        step = max(root, 1)
        peers = {"dst": (rank + step) % size, "src": (rank - step) % size}
        return cls(name, x, inputs[peers["src"]], peers)

    def call(self, comm, x, out, blocking=True):
        """Return the result, or None for a rank that gets none."""
        if self.name == "broadcast":
            call(comm, "broadcast", blocking, out if x is None else x, **self.arguments)
            return out
        if self.name != "send":
            return call(comm, self.name, blocking, x, out=out, **self.arguments)
        dst, src = self.arguments["dst"], self.arguments["src"]
        if blocking and comm.rank % 2:
            request = comm.irecv(out, src)
            comm.send(x, dst)
        else:
            request = comm.isend(x, dst)
            call(comm, "recv", blocking, out, src)
        request.wait(DEADLINE)
        return out

    def buffers(self, for_x, for_out):
        """Return an input and an `out`, from functions of a shape and a dtype."""
        pairs = (for_x, self.x), (for_out, self.expected)
        return [None if like is None else new(like.shape, like.dtype) for new, like in pairs]

    def check(self, comm, x, out, blocking=True):
        """Fill `x`, make the call, and compare."""
        if x is not None:
            x[...] = self.x
        if out is not None:
            out[...] = 0
        self.call(comm, x, out, blocking)
        for actual, expected in ((x, self.x), (out, self.expected)):
            if expected is not None:
                assert_same(actual, expected)
