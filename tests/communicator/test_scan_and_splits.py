"""`scan`, and `splits` in `scatter` and `reduce_scatter`."""

import numpy as np
import pytest
from harness import DTYPES, assert_same, assert_works, call, ops_for, reduced, samples

from commlib import MismatchError


def identity(op, dtype):
    if op in ("sum", "bor", "bxor", "prod"):
        return np.array(op == "prod").astype(dtype)
    if dtype.kind == "b":
        return np.array(op != "max")
    if op == "band":
        return ~np.zeros((), dtype)
    low, high = (
        (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    )
    return np.array(high if op == "min" else low, dtype)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("shape", [(), (0, 2), (5, 3), (70_001,)])
def test_scan_with_every_dtype_and_op(on_ranks, size, shape):
    @on_ranks(size)
    def _(comm):
        for dtype in DTYPES:
            inputs = samples(size, shape, dtype)
            x = inputs[comm.rank]
            for op in sorted(set(ops_for(dtype)) - {"mean"}):
                assert_same(comm.scan(x, op), reduced(inputs[: comm.rank + 1], op))
                before = inputs[: comm.rank] or [np.full(shape, identity(op, dtype), dtype)]
                assert_same(comm.scan(x, op, exclusive=True), reduced(before, op))


@pytest.mark.parametrize("count", [10, 100_000])
@pytest.mark.parametrize("exclusive", [False, True])
def test_scan_into_any_layout(on_ranks, count, exclusive):
    @on_ranks(3)
    def _(comm):
        inputs = samples(3, count, "i4")
        expected = reduced([np.zeros(count, "i4"), *inputs[: comm.rank + (not exclusive)]])
        for blocking in (True, False):
            memory = np.zeros(2 * count + 1, "i4")
            dense, shifted, strided = memory[:count], memory[1 : count + 1], memory[1::2]
            swapped = np.zeros(count, ">i4")
            for x, out in [(dense,) * 2, (strided,) * 2, (dense, shifted), (swapped, strided)]:
                x[...] = inputs[comm.rank]
                assert call(comm, "scan", blocking, x, exclusive=exclusive, out=out) is out
                assert_same(out, expected)


@pytest.mark.borrowable
def test_scan_of_a_number_gives_each_rank_its_offset(on_ranks):
    @on_ranks(4)
    def offsets(comm):
        return comm.scan(10 + comm.rank, exclusive=True)

    assert offsets == [0, 10, 21, 33]


@pytest.mark.borrowable
@pytest.mark.parametrize("columns", [1, 50_000])
@pytest.mark.parametrize("splits", [[1, 5, 3], [0, 9, 0], [9, 0, 0], [3, 3, 3]])
def test_splits(on_ranks, columns, splits):
    @on_ranks(3)
    def _(comm):
        inputs, cuts = samples(3, (9, columns), "f4"), np.cumsum(splits)[:-1]
        x = comm.empty((9, columns), "f4")
        x[...] = inputs[comm.rank]
        total, part = (np.split(y, cuts)[comm.rank] for y in (reduced(inputs), inputs[1]))
        for given in (inputs[comm.rank], x):
            assert_same(comm.reduce_scatter(given, splits=np.array(splits)), total)
            out = comm.empty(part.shape, "f4")
            assert_same(comm.reduce_scatter(given, splits=splits, out=out), total)
            assert_same(comm.scatter(given, root=1, splits=splits, out=out), part)
            at_root = {"x": given, "splits": splits} if comm.rank == 1 else {"x": None}
            assert_same(comm.iscatter(root=1, **at_root).wait(), part)


DISAGREEMENTS = {
    r"exclusive scan\(sum\)": lambda comm, x: comm.scan(x, exclusive=comm.rank == 1),
    r"scan\(bor\)": lambda comm, x: comm.scan(x, ["band", "bor"][comm.rank]),
    r"allreduce\(sum\)": lambda comm, x: (comm.scan if comm.rank else comm.allreduce)(x),
    r"allreduce\(bxor\)": lambda comm, x: comm.allreduce(x, ["bor", "bxor"][comm.rank]),
    r"reduce_scatter\(sum, splits=\[1, 3\]\)": lambda comm, x: comm.reduce_scatter(
        x, splits=[[3, 1], [1, 3]][comm.rank]
    ),
    r"scatter\(root=0, splits=\[1, 3\]\)": lambda comm, x: comm.scatter(
        x, splits=[[3, 1], [1, 3]][comm.rank]
    ),
    r"scatter\(root=0, splits=\[4, 0\]\)": lambda comm, x: comm.scatter(
        x, splits=[None, [4, 0]][comm.rank]
    ),
}


@pytest.mark.parametrize("shown", DISAGREEMENTS)
@pytest.mark.parametrize("columns", [1, 50_000])
def test_ranks_that_disagree_are_told(on_ranks, shown, columns):
    @on_ranks(2)
    def _(comm):
        with pytest.raises(MismatchError, match=shown):
            DISAGREEMENTS[shown](comm, np.ones((4, columns), "i4"))
        assert_works(comm)


def test_bad_arguments(on_ranks):
    @on_ranks(2)
    def _(comm):
        x = np.ones(4)
        with pytest.raises(ValueError, match="scan has no op 'mean'"):
            comm.scan(x, "mean")
        with pytest.raises(TypeError, match="'band' needs integers or bools, but x is float64"):
            comm.allreduce(x, "band")
        for splits, text in [
            ([1, 2], "add up to the 4 rows"),
            ([5, -1], "negative"),
            ([4], "each"),
        ]:
            with pytest.raises(ValueError, match=text):
                comm.reduce_scatter(x, splits=splits)
            with pytest.raises(MismatchError if comm.rank else ValueError, match=text):
                comm.scatter(x, splits=None if comm.rank else splits)
        assert_works(comm)
