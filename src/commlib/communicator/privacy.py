"""Keeps bytes that a rank will deserialize on commlib's own connections. See SECURITY.md."""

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


def spans_hosts(comm: _core.Communicator) -> bool:
    return comm.local_size < comm.size


def uses_ucx(comm: _core.Communicator) -> bool:
    return "ucx" in comm.transport
