"""Keeps bytes that a rank deserializes on commlib's own connections. See docs/security.md."""

import hashlib

import numpy as np

from commlib import _core


class PrivateCalls:
    """Within the block, this thread's calls on `comm` use no fabric, NCCL or external back end.

    All ranks of a call must make it in such a block, as must both ends of a message. Send the
    length in it too: whoever can change that can make a pickle start in the middle of a string.
    """

    __slots__ = ("_comm", "_was_private")

    def __init__(self, comm: _core.Communicator) -> None:
        self._comm = comm

    def __enter__(self) -> None:
        self._was_private = self._comm._is_private
        self._comm._is_private = True

    def __exit__(self, *_: object) -> None:
        self._comm._is_private = self._was_private


class PrivateGather:
    """Joins the ranks' bytes in a private call. It is quickest when all pass the same."""

    def __init__(self, comm: _core.Communicator, *, has_backend: bool) -> None:
        self._comm, self._has_fabric = comm, uses_ucx(comm)
        self._is_private_anyway = not (self._has_fabric or has_backend)

    def __call__(self, mine: bytes) -> bytes:
        if self._is_private_anyway:
            return self._gather(mine)
        # The fabric is many times faster, and if the ranks agree, none needs another's bytes.
        if self._has_fabric:
            digest = hashlib.blake2b(mine, digest_size=16).digest()
            if self._gather(digest) == digest * self._comm.size:
                return mine * self._comm.size
        with PrivateCalls(self._comm):
            return self._gather(mine)

    def _gather(self, data: bytes) -> bytes:
        return self._comm.allgather(np.frombuffer(data, np.uint8)).tobytes()


def spans_hosts(comm: _core.Communicator) -> bool:
    return comm.local_size < comm.size


def uses_ucx(comm: _core.Communicator) -> bool:
    return "ucx" in comm.transport
