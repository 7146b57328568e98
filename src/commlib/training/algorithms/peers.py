"""How an algorithm reaches the other ranks."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlib.communicator import Communicator
from commlib.training.compression import LossyCompressor, MinMax
from commlib.training.negotiator import Negotiator
from commlib.training.operation import Operation, T
from commlib.training.signatures import Signature

Vector = NDArray[Any]


class Peers:
    """An algorithm's way to communicate with the other ranks of the optimizer's process set.

    All ranks must make the same calls, and except for `start_mean` in the same step. A rank that
    has called `join` does not take part, since it would add zeros to the weights.

    Attributes:
        rank: This rank's number in the process set.
        size: The number of ranks in the process set.
    """

    def __init__(self, negotiator: Negotiator, name: str, steps: Callable[[], int]) -> None:
        self.rank, self.size = negotiator.rank, negotiator.size
        self._negotiator, self._name, self._steps = negotiator, name, steps
        self._rounds = itertools.count(1)
        # No error feedback, since residuals would be state that differs between ranks.
        self._bytes = LossyCompressor(MinMax(), error_feedback=False, min_bytes=0)

    def mean(self, x: Vector) -> Vector:
        """Return the mean of the ranks' vectors.

        Args:
            x: This rank's vector, of the same shape and dtype on all ranks.

        Raises:
            MismatchError: The ranks made different calls, or are in different steps.
        """
        return self._call("mean", x, lambda comm: comm.allreduce(x, "mean"))

    def mean_in_bytes(self, x: Vector) -> Vector:
        """Return an approximate mean, the same on all ranks. Each value is sent as one byte.

        Args:
            x: This rank's vector, of the same shape and dtype on all ranks.

        Raises:
            MismatchError: The ranks made different calls, or are in different steps.
        """
        return self._call("mean_in_bytes", x, lambda comm: self._bytes.allreduce(comm, x))

    def start_mean(self, x: Vector) -> Operation[Vector]:
        """Start a `mean` in the background. The other ranks may be in any step.

        Args:
            x: This rank's vector, of the same shape and dtype on all ranks.
                Do not change it until the mean is done.

        Returns:
            A handle with the attribute `done`, whose `wait()` returns the mean.
        """
        key = f"{self._name}: background mean #{next(self._rounds)}"
        signature = Signature(key, 0, "mean", "cpu", (), (("", x.dtype.name, x.shape),))
        return self._negotiator.submit(signature, lambda c: c.allreduce(x, "mean")).in_background()

    def exchange(self, x: Vector, partners: Iterable[int]) -> list[Vector]:
        """Send a vector to each partner, and receive each partner's.

        Args:
            x: This rank's vector, of the same shape and dtype on all ranks.
            partners: The ranks to exchange with, which may be none. Each must name this rank too.

        Returns:
            The partners' vectors, in the order of `partners`.

        Raises:
            MismatchError: The ranks made different calls, or are in different steps.
            ValueError: On all ranks, if a partner is repeated, does not exist or is not mutual.
        """
        ranks = list(partners)

        def body(comm: Communicator) -> list[Vector]:
            # Check first, or a rank would wait forever for a partner that does not name it.
            links = comm.allgather(np.array([(self.rank, r) for r in ranks], int).reshape(-1, 2))
            _check_links({(a, b) for a, b in links.tolist()}, len(links), self.size)
            receives = [comm.irecv(np.empty_like(x), rank) for rank in ranks]
            for send in [comm.isend(x, rank) for rank in ranks]:
                send.wait()
            return [receive.wait() for receive in receives]

        return self._call("exchange", x, body)

    def _call(self, kind: str, x: Vector, body: Callable[[Communicator], T]) -> T:
        # One key for them all, so that ranks which are out of step get an error, and do not wait.
        arguments, specs = (("step", self._steps()),), (("", x.dtype.name, x.shape),)
        signature = Signature(self._name, 0, kind, "cpu", arguments, specs)
        return self._negotiator.submit(signature, body).wait()


def _check_links(links: set[tuple[int, int]], count: int, size: int) -> None:
    if len(links) != count:
        raise ValueError("a rank has named one of its partners twice")
    for rank, partner in sorted(links):
        if partner == rank or not 0 <= partner < size:
            raise ValueError(f"rank {rank} of {size} cannot have {partner} as a partner")
        if (partner, rank) not in links:
            raise ValueError(f"rank {rank} has rank {partner} as a partner, but not the reverse")
