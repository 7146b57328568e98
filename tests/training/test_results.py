"""What each operation computes."""

import numpy as np
import pytest
from harness import BFLOAT16, FLOATS, INTEGERS, assert_same, host_of, reduced, sample, samples

from commlib.training import basics, collectives
from commlib.training.basics import Adasum, Average, Max, Min, Product, Sum

SHAPES = [(), (0, 2), (3,), (5, 7), (70_000,), (2, 3)]


@pytest.mark.parametrize(
    ("op", "name"), [(Sum, "sum"), (Min, "min"), (Max, "max"), (Product, "prod")]
)
def test_a_group_of_mixed_types_and_sizes(on_engine, op, name):
    @on_engine(3)
    def _(rank):
        inputs = [samples(3, s, t) for s in SHAPES for t in ("float32", "int16", BFLOAT16, "bool")]
        mine = [each[rank] for each in inputs]
        for result, each in zip(collectives.allreduce(mine, op=op).wait(), inputs, strict=True):
            assert_same(result, reduced(each, name))
        copies = [x.copy(order="F") for x in mine]
        collectives.allreduce(copies, op=op, outs=copies).wait()
        for result, each in zip(copies, inputs, strict=True):
            assert_same(result, reduced(each, name))


@pytest.mark.parametrize("count", [1, 3], ids=["alone", "fused"])
def test_scaling_and_averaging(on_engine, count):
    @on_engine(3)
    def _(rank):
        def result(call, values, **options):
            return call([values] * count, **options).wait()[-1]

        for dtype in FLOATS:
            x = np.full(6, 4 * (rank + 1), dtype)
            for call, rows in ((collectives.allreduce, 6), (collectives.reducescatter, 2)):
                scaled = result(call, x, prescale=0.25, postscale=3)
                assert_same(scaled, np.full(rows, 6, dtype))
            assert_same(x, np.full(6, 4 * (rank + 1), dtype))
        x = np.array([rank, -7, 7], "int32")
        assert_same(result(collectives.allreduce, x), np.array([1, -7, 7], "int32"))
        truncated = result(collectives.allreduce, x, op=Sum, prescale=0.5, postscale=0.5)
        assert_same(truncated, np.array([0, -4, 4], "int32"))


def test_the_mean_of_integers_is_exact_and_rounded_towards_zero(on_engine):
    @on_engine(3)
    def _(rank):
        for dtype in INTEGERS:
            inputs = samples(3, (30, 2), dtype)
            for x in inputs:
                x[0] = np.iinfo(dtype).min, np.iinfo(dtype).max
            totals = sum(x.astype(object) for x in inputs)
            expected = (np.sign(totals) * (abs(totals) // 3)).astype(dtype)
            x = inputs[rank]
            assert_same(collectives.allreduce([x]).wait()[0], expected)
            assert_same(collectives.allreduce([x[0, 1, ...]]).wait()[0], expected[0, 1, ...])
            assert_same(collectives.reducescatter([x]).wait()[0], np.split(expected, 3)[rank])
            fused = [x.copy(), x.copy(order="F")]
            collectives.allreduce(fused, outs=fused).wait()
            assert_same(np.stack(fused), np.stack([expected] * 2))
        # 601 / 3 is not rounded before it is scaled.
        x = np.array([200 + (rank == 0)], "uint8")
        assert collectives.allreduce([x], postscale=0.999).wait()[0] == 200
        with pytest.raises(ValueError, match="no dimensions"):
            collectives.reducescatter([np.array(1)]).wait()


def test_what_a_dtype_cannot_do(on_engine):
    @on_engine(1)
    def _(rank):
        for x, op, cause in (
            (np.ones(2, bool), Average, "bool, and cannot be averaged"),
            (np.ones(2, int), Adasum, "Adasum needs real floats"),
            (np.array(["a"]), Sum, "cannot be sent"),
        ):
            with pytest.raises(TypeError, match=cause):
                collectives.allreduce([x], op=op)
        with pytest.raises(ValueError, match="not both"):
            collectives.choose_op(Sum, True)


def adasum_by_definition(vectors):
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=False)
        combined = [(1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b for a, b in pairs]
        vectors = combined + vectors[2 * len(combined) :]
    return vectors[0]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
def test_adasum(on_engine, size):
    @on_engine(size)
    def _(rank):
        groups = [np.random.default_rng(n).normal(1, 1, (size, n)) for n in (2, 400_003)]
        results = collectives.allreduce([each[rank] for each in groups], op=Adasum).wait()
        for result, each in zip(results, groups, strict=True):
            np.testing.assert_allclose(result, adasum_by_definition(list(each)), atol=1e-9)
        parallel, orthogonal, zeros = collectives.allreduce(
            [np.ones((2, 2), "float16"), np.eye(size, dtype="float32")[rank], np.zeros(3)],
            op=Adasum,
        ).wait()
        assert_same(parallel, np.ones((2, 2), "float16"))
        assert_same(orthogonal, np.ones(size, "float32"))
        assert_same(zeros, np.zeros(3))


def test_movement(on_engine):
    @on_engine(3)
    def _(rank):
        inputs = [sample((r + 2, 2), "int32", r) for r in range(3)]
        x = inputs[rank]
        assert_same(collectives.allgather([x]).wait()[0], np.concatenate(inputs))

        values, rows = collectives.alltoall(x, [rank, 2, 0]).wait()
        parts = [np.split(inputs[r], [r, r + 2])[rank] for r in range(3)]
        assert_same(values, np.concatenate(parts))
        assert list(rows) == [len(part) for part in parts]
        rows = collectives.alltoall(x).wait()[1]
        assert list(rows) == [len(np.array_split(each, 3)[rank]) for each in inputs]

        y = np.full(2, rank)
        assert_same(collectives.broadcast([y], 1).wait()[0], np.full(2, 1))
        assert y[0] == rank
        collectives.broadcast([y], 2, in_place=True).wait()
        assert y[0] == 2
        assert basics.allgather_object({rank}) == [{0}, {1}, {2}]


def test_local_and_cross_ranks(on_engine, transport):
    @on_engine(4)
    def places(rank):
        names = ("local_rank", "local_size", "cross_rank", "cross_size", "is_homogeneous")
        return tuple(getattr(basics, name)() for name in names)

    if host_of(1, transport) == 0:
        assert places == [(rank, 4, 0, 1, True) for rank in range(4)]
    else:
        assert places == [
            (0, 3, 0, 2, False),
            (0, 1, 1, 2, False),
            (1, 3, 0, 1, False),
            (2, 3, 0, 1, False),
        ]
