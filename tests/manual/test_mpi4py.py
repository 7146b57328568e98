"""The guide for mpi4py users: each row of its tables against mpi4py, and the two examples."""

import ast
import math
import re
import runpy
import sys

import numpy as np
import pytest
from pages import PAGES, ROOT
from spawning import COMMLIB

import commlib

ROWS = re.findall(r"^\| `([^`]*)` \| `([^`]*)` \|$", PAGES["mpi4py"].read_text(), re.M)
HEAT, MASTER_WORKERS = (str(ROOT / "examples" / name) for name in ("heat.py", "master_workers.py"))

# What the other side of a row does, or what the row needs first: (a pattern in its mpi4py
# code, mpi4py's code, ours). The first that matches applies.
BEFORE = [
    (r"\.(Recv|Irecv|Probe)\(", "sent = comm.Isend(x, dst, tag)", "sent = comm.isend(x, dst, tag)"),
    (r"\.i?recv\(", "sent = comm.isend(obj, dst, tag)", "sent = comm.isend_object(obj, dst, tag)"),
    (r"request\.", "request = comm.Irecv(y, src, tag)", "request = comm.irecv(y, src, tag)"),
    (r"group\.", "group = comm.Dup()", "group = comm.split(0)"),
    (
        r"requests",
        "requests = [MPI.Request(), comm.Irecv(y, src, tag)]\ncomm.Send(x, dst, tag)",
        "requests = [None, comm.irecv(y, src, tag)]\ncomm.send(x, dst, tag)",
    ),
]
AFTER = [
    (r"\.(Send|Isend)\(", "comm.Recv(y, src, tag)", "comm.recv(y, src, tag)"),
    (r"\.i?send\(", "obj = comm.recv(None, src, tag)", "obj = comm.recv_object(src, tag)"),
    (
        r"Probe\(status",
        "comm.Recv(y, src, tag); sent.Wait()",
        "comm.recv(y, src, tag); sent.wait()",
    ),
    (r"\.(Recv|Irecv|i?recv)\(", "sent.Wait()", "sent.wait()"),
    (r"Test\(", "request.Cancel(); request.Wait()", "request.cancel()"),
    (r"Exscan", "y *= comm.rank > 0", ""),  # MPI leaves the first rank's result undefined.
]


def variables(rank):
    """Return what the rows refer to, on three ranks."""
    counts = [1, 3, 2]
    return {
        "x": np.arange(1, 7) * (rank + 2),
        "y": np.full(6, -1),
        "part": np.arange(2) - 10 * rank,
        "share": np.arange(counts[rank]) + 10 * rank,
        "shares": np.zeros(3 * counts[rank], int),
        "counts": counts,
        "out_counts": [counts[rank]] * 3,
        "flags": np.array([True, False, rank == 1]),
        "flags_out": np.zeros(3, bool),
        "obj": {"from": rank},
        "objs": [(rank, to) for to in range(3)],
        "number": [2.5, 1.5, 4.0][rank],
        "dst": (rank + 1) % 3,
        "src": (rank - 1) % 3,
        "tag": 7,
        "root": 1,
        "color": rank % 2,
        "key": -rank,
        "i": None,
    }


def outcome(row, side, comm, **names):
    """Run one side of a row. Return its last expression's value, and the variables afterwards."""

    def context(table):
        return next((each[1 + side] for each in table if re.search(each[0], row[0])), "")

    names |= {"comm": comm, "np": np, **variables(comm.rank)}
    exec(context(BEFORE), names)
    *first, last = row[side].split("; ")
    exec("\n".join(first), names)
    is_expression = isinstance(ast.parse(last).body[0], ast.Expr)
    value = eval(last, names) if is_expression else exec(last, names)
    exec(context(AFTER), names)
    comm.barrier()
    state = {name: names[name] for name in variables(0)}
    return value, {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in state.items()}


def test_every_row_of_the_tables_of_calls_is_found():
    calls = PAGES["mpi4py"].read_text().split("\n## Calls\n")[1].split("\n## ")[0]
    assert len(ROWS) == calls.count("\n| `") > 50


@pytest.mark.parametrize("row", ROWS, ids=[theirs for theirs, _ in ROWS])
def test_a_row_does_what_mpi4py_does(pool, row):
    @pool.on_ranks("openmpi", 3, connect=False)
    def _(rank):
        from mpi4py import MPI

        expected, state = outcome(row, 0, MPI.COMM_WORLD, MPI=MPI, s=MPI.Status())
        with commlib.init(mpi=MPI.COMM_WORLD, backend="auto") as comm:
            assert comm.backend == "auto"
            value, ours = outcome(row, 1, comm, commlib=commlib, ANY=commlib.ANY, math=math)
            assert ours == state
            if isinstance(expected, MPI.Comm):
                place = value and (value.rank, value.size)
                assert place == ((expected.rank, expected.size) if expected else None)
            # Its calls on buffers return nothing, and its waits only True.
            elif expected is not None and not re.search(r"Wait(all)?\(\w*\)$", row[0]):
                assert value == expected


def plate_of_one_process(cells, steps, hot, rate):
    u = np.zeros((cells + 2, cells + 2))
    u[0] = hot
    for _ in range(steps):
        around = sum(np.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
        u[1:-1, 1:-1] += rate * (around - 4 * u)[1:-1, 1:-1]
    return u[1:-1, 1:-1]


@pytest.fixture(scope="module")
def plate():
    example = runpy.run_path(HEAT)
    return plate_of_one_process(*(example[name] for name in ("CELLS", "STEPS", "HOT", "RATE")))


@pytest.mark.parametrize("ranks", [1, 4, 5])
def test_heat_gives_the_plate_of_one_process(pool, plate, ranks):
    """Four ranks exchange rows and columns, and five have blocks of different heights."""

    @pool.on_ranks("shm", ranks)
    def plates(comm):
        return runpy.run_path(HEAT)["simulate"](comm)

    np.testing.assert_allclose(plates[0], plate, rtol=1e-9, atol=1e-12)
    assert plates[1:] == [None] * (ranks - 1)


def launch(spawn, example, ranks):
    run = [*COMMLIB, "run", "-n", str(ranks)]
    return spawn.start([*run, sys.executable, example])


def test_heat_prints_the_mean(spawn, plate):
    assert launch(spawn, HEAT, 2).finish().lines == [
        f"[0] mean temperature {plate.mean():.6f} after 500 steps"
    ]


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_workers_find_the_primes_of_a_sieve(spawn, ranks):
    limit = runpy.run_path(MASTER_WORKERS)["LIMIT"]
    is_prime = np.arange(limit) > 1
    for n in range(2, math.isqrt(limit) + 1):
        is_prime[n * n :: n] = False
    lines = launch(spawn, MASTER_WORKERS, ranks).finish().lines
    assert lines == [f"[0] {is_prime.sum()} primes below {limit}"]


def test_a_master_alone_says_that_it_needs_workers(spawn):
    assert "needs workers" in spawn.start([sys.executable, MASTER_WORKERS]).finish(1).err
