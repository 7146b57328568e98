"""Adasum: gradients add where they are orthogonal, and average where they are parallel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from commlib.communicator import Communicator

# Elements at a time, which bounds the copies in double precision.
_CHUNK = 1 << 16


def adasum(comm: Communicator, x: NDArray[Any]) -> NDArray[Any]:
    """Combine neighbouring ranks' x, then neighbouring pairs, and so on. Any number of ranks works.

    The result is a weighted sum whose weights follow from the inputs' inner products. So each rank
    takes one slice of every input, and the tree is computed from those products alone.
    """
    arrived = comm.alltoall(x.reshape(-1))
    slices = arrived.reshape(comm.size, arrived.size // comm.size)
    chunks = [slice(at, at + _CHUNK) for at in range(0, slices.shape[1], _CHUNK)]
    products = np.zeros((comm.size, comm.size))
    mine = np.empty(slices.shape[1], x.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        for chunk in chunks:
            wide = slices[:, chunk].astype(np.float64)
            products += wide @ wide.T
        weights = _weights(comm.allreduce(products))
        for chunk in chunks:
            mine[chunk] = weights @ slices[:, chunk].astype(np.float64)
    return comm.allgather(mine).reshape(x.shape)


def _weights(products: NDArray[np.float64]) -> NDArray[np.float64]:
    size = len(products)
    weights = np.ones(size)
    width = 1
    while width < size:
        for start in range(0, size - width, 2 * width):
            a, b = slice(start, start + width), slice(start + width, start + 2 * width)
            shared = weights[a] @ products[a, b] @ weights[b]
            for side in (a, b):
                if square := weights[side] @ products[side, side] @ weights[side]:
                    weights[side] *= 1 - shared / (2 * square)
        width *= 2
    return weights
