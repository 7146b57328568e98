"""The site's MPI, through mpi4py."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from commlib.communicator.backends.interface import Allgather, Flat, Poll
from commlib.errors import CommError

# Before MPI 4 a count is an int.
_PIECE = 1 << 30

_tags = itertools.count()
# MPI cannot cancel a collective, and may still write to the buffers that these keep alive.
_abandoned: list[Poll] = []


def mpi_world() -> Any:
    """Start MPI if nobody has, and return its world."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second without a libmpi
        raise CommError(
            f"the back end mpi needs mpi4py, built for this site's MPI: {error}"
        ) from error
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise CommError("the back end mpi works only between MPI.Init and MPI.Finalize")
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise CommError("the back end mpi needs an MPI that was started with MPI_THREAD_MULTIPLE")
    return MPI.COMM_WORLD


class MpiBackend:
    def __init__(self, allgather: Allgather) -> None:
        from mpi4py import MPI

        self._mpi, world = MPI, MPI.COMM_WORLD
        self._ops = {"sum": MPI.SUM, "min": MPI.MIN, "max": MPI.MAX}
        # The tag keeps apart groups that different threads make at once.
        mine = json.dumps([world.rank, (next(_tags) * world.size + world.rank) % 2**15])
        ranks, tags = zip(*map(json.loads, allgather(mine.encode())), strict=True)
        self._comm = world.Create_group(world.group.Incl(ranks), tags[0])

    def allreduce(self, data: Flat, op: str) -> Poll:
        in_place, reduction = self._mpi.IN_PLACE, self._ops[op]
        return self._poll([self._comm.Iallreduce(in_place, p, reduction) for p in _cut(data)], data)

    def broadcast(self, data: Flat, root: int) -> Poll:
        return self._poll([self._comm.Ibcast(piece, root) for piece in _cut(data)], data)

    def allgather(self, source: Flat, target: Flat) -> Poll:
        return self._poll([self._comm.Iallgather(source, target)], source, target)

    def alltoall(
        self, source: Flat, sent: Sequence[int], target: Flat, received: Sequence[int]
    ) -> Poll:
        request = self._comm.Ialltoallv((source, list(sent)), (target, list(received)))
        return self._poll([request], source, target)

    def close(self, abandoned: Poll | None) -> None:
        if abandoned:
            _abandoned.append(abandoned)
        elif not self._mpi.Is_finalized():
            self._comm.Free()

    def _poll(self, requests: list[Any], *buffers: Flat) -> Poll:
        def poll(_kept: object = buffers) -> bool:
            return bool(self._mpi.Request.Testall(requests))

        return poll


def _cut(data: Flat) -> list[Flat]:
    return [data[at : at + _PIECE] for at in range(0, len(data), _PIECE)]
