"""An endless, seeded series of calls, each checked against NumPy."""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import commlib

_KINDS = (
    "allreduce in_place requests reduce broadcast allgather gather scatter reduce_scatter alltoall "
    "ring group barrier"
)
_COUNTS = (1, 100, 5_000, 70_000, 300_000)
# Enough for an array to be promoted, so that a fault may come before, during or after that.
_REPEATS = 40
_REPEATED_COUNTS = (20_000, 60_000)

# Takes what a buffer is for, and its number of elements.
_Allocator = Callable[[str, int], NDArray[Any]]


class WrongResult(Exception):
    pass


def step(comm: commlib.Communicator, seed: int, number: int) -> None:
    rng = random.Random(f"{seed} {number}")
    kind, count, root = rng.choice(_KINDS.split()), rng.choice(_COUNTS), rng.randrange(comm.size)
    memory, repeats = rng.choice(["new", "new", "empty", "reused"]), 1
    if memory == "reused":
        count, repeats = rng.choice(_REPEATED_COUNTS), 1 if kind == "group" else _REPEATS
    allocators: dict[str, _Allocator] = {
        "new": lambda _, length: np.empty(length, np.int64),
        "empty": lambda _, length: comm.empty(length + comm.rank, np.int64)[comm.rank :],
        "reused": _reused,
    }
    for repeat in range(repeats):
        # It differs by place and call, so that stale or misplaced data shows.
        base = np.arange(count, dtype=np.int64) + 1000 * number + repeat + 1
        if not _is_right(comm, kind, base, root, allocators[memory]):
            raise WrongResult(f"step {number}, {kind} of {count} in {memory} memory")


@functools.cache
def _reused(purpose: str, length: int) -> NDArray[Any]:
    return np.empty(length, np.int64)


def _is_right(
    comm: commlib.Communicator, kind: str, base: NDArray[Any], root: int, allocate: _Allocator
) -> bool:
    """Make one kind of call, and return whether its result is NumPy's."""
    rank, ranks = comm.rank, range(comm.size)

    def given(by: int) -> NDArray[Any]:
        return base << (2 * by)

    def part(whole: NDArray[Any]) -> NDArray[Any]:
        return np.array_split(whole, comm.size)[rank]

    def gives(call: Callable[..., Any], expected: NDArray[Any], **arguments: Any) -> bool:
        result = call(x, out=allocate("out", len(expected)), **arguments)
        return result is None or np.array_equal(result, expected)

    x, total = allocate("x", len(base)), base * sum(4**r for r in ranks)
    x[:] = given(rank)
    if kind == "allreduce":
        return np.array_equal(comm.allreduce(x), total)
    if kind == "in_place":
        return np.array_equal(comm.allreduce(x, out=x), total)
    if kind == "requests":
        requests = [comm.iallreduce(x, out=allocate(f"out {i}", len(x))) for i in range(3)]
        return all(np.array_equal(request.wait(), total) for request in requests)
    if kind == "reduce":
        return gives(comm.reduce, total, root=root)
    if kind == "broadcast":
        return np.array_equal(comm.broadcast(x, root=root), given(root))
    if kind == "allgather":
        return gives(comm.allgather, np.concatenate([given(r) for r in ranks]))
    if kind == "gather":
        return gives(comm.gather, np.concatenate([given(r) for r in ranks]), root=root)
    if kind == "scatter":
        return gives(comm.scatter, part(given(root)), root=root)
    if kind == "reduce_scatter":
        return gives(comm.reduce_scatter, part(total))
    if kind == "alltoall":
        return gives(comm.alltoall, np.concatenate([part(given(r)) for r in ranks]))
    if kind == "ring":
        sending = comm.isend(x, (rank + 1) % comm.size)
        received = comm.recv(allocate("out", len(x)), ranks[rank - 1])
        sending.wait()
        return np.array_equal(received, given(ranks[rank - 1]))
    if kind == "group":
        group = comm.split(rank % 2)
        assert group is not None
        try:
            with group:
                return gives(group.allreduce, base * sum(4**r for r in ranks[rank % 2 :: 2]))
        except commlib.PeerLostError:
            # That names the group's ranks. The whole job has lost them too, and must say so.
            comm.barrier()
            raise
    comm.barrier()
    return True
