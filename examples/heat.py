"""The heat equation on a square plate whose top edge is hot, by explicit finite differences.

    commlib run -n 4 python examples/heat.py

The ranks form a grid, and each owns one block of the plate. Around its block it keeps a halo: a
copy of its neighbours' nearest cells, which it renews before each step. Any number of ranks
therefore computes the same temperatures.
"""

import math

import numpy as np
from numpy.typing import NDArray

import commlib

CELLS = 96
STEPS = 500
HOT = 100.0
# Diffusivity times the time step, over the square of a cell's width. Above 1/4 it is unstable.
RATE = 0.2


def simulate(comm: commlib.Communicator) -> NDArray[np.float64] | None:
    """Return the whole plate on rank 0, and None on the other ranks."""
    columns = max(n for n in range(1, math.isqrt(comm.size) + 1) if comm.size % n == 0)
    rows = comm.size // columns
    row, column = divmod(comm.rank, columns)
    # Nothing is exchanged with None, so there the halo keeps the temperature of the plate's edge.
    up = comm.rank - columns if row > 0 else None
    down = comm.rank + columns if row < rows - 1 else None
    left = comm.rank - 1 if column > 0 else None
    right = comm.rank + 1 if column < columns - 1 else None

    u = np.zeros((len(range(row, CELLS, rows)) + 2, len(range(column, CELLS, columns)) + 2))
    if up is None:
        u[0] = HOT
    block = u[1:-1, 1:-1]

    for _ in range(STEPS):
        comm.sendrecv(u[1], up, u[-1], down)
        comm.sendrecv(u[-2], down, u[0], up)
        # A column is not contiguous, and needs neither a copy nor a datatype.
        comm.sendrecv(u[:, 1], left, u[:, -1], right)
        comm.sendrecv(u[:, -2], right, u[:, 0], left)
        block += RATE * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * block)

    blocks = comm.gather_object(block)
    if blocks is None:
        return None
    return np.block([blocks[first : first + columns] for first in range(0, comm.size, columns)])


if __name__ == "__main__":
    with commlib.init() as comm:
        plate = simulate(comm)
    if plate is not None:
        print(f"mean temperature {plate.mean():.6f} after {STEPS} steps")
