"""The bits of a reduction, with each set of kernels that this processor can run."""

import hashlib
import time

import ml_dtypes
import numpy as np
import pytest
from harness import (
    COMPLEX,
    DTYPES,
    FLOATS,
    HALVES,
    assert_same,
    call,
    ops_for,
    reduced,
    samples,
)

import commlib
from commlib import _core


@pytest.fixture(scope="module", params=_core.kernels())
def with_kernel(pool, request):
    return lambda size: pool.on_ranks("shm", size, kernel=request.param)


def noise(size, count, dtype):
    """Values of many magnitudes, whose sum depends on the order."""
    rng = np.random.default_rng(count)
    values = rng.standard_normal((size, count)) * 2.0 ** rng.integers(-6, 6, (size, count))
    return list((values * (1 + 0.3j) if dtype in COMPLEX else values).astype(dtype))


def test_the_best_kernel_is_the_default(pool):
    assert _core.kernels()[-1] == "portable"
    assert pool.on_ranks("shm", 1)(lambda comm: comm.kernel) == [_core.kernels()[0]]


@pytest.mark.parametrize("kernel", _core.kernels())
def test_a_kernel_can_be_chosen(pool, kernel):
    assert pool.on_ranks("shm", 2, kernel=kernel)(lambda comm: comm.kernel) == [kernel] * 2


def test_a_kernel_of_another_processor_is_refused():
    foreign = "avx2" if "neon" in _core.kernels() else "neon"
    with pytest.raises(ValueError, match=f"{foreign}.*portable"):
        commlib.init(kernel=foreign)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_every_dtype_and_reduction_with_every_tail(with_kernel, size):
    @with_kernel(size)
    def _(comm):
        for dtype in DTYPES:
            inputs = samples(size, 1000, dtype)
            for op in ops_for(dtype):
                expected = reduced(inputs, op)
                for count in (*range(1, 67 if size == 2 else 4), 127, 128, 129, 257, 999):
                    out = np.ones(count + 2, dtype)
                    comm.allreduce(inputs[comm.rank][1 : count + 1], op, out=out[1:-1])
                    assert_same(out[1:-1], expected[1 : count + 1])
                    assert out[0] == out[-1] == 1


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_all_65536_values(with_kernel, dtype, size):
    @with_kernel(size)
    def _(comm):
        bits = np.arange(2**16, dtype=np.uint16)
        shuffled = np.random.default_rng(0).permutation(bits)
        one = np.ones(2**16, dtype).view(np.uint16)
        # Neighbours make ties, and opposites cancel.
        for partner in (bits * 0, one, bits, np.roll(bits, 1), bits ^ 0x8000, shuffled):
            inputs = [x.view(dtype) for x in (bits, partner, shuffled[::-1].copy())[:size]]
            for op in ops_for(dtype):
                assert_same(comm.allreduce(inputs[comm.rank], op), reduced(inputs, op))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_pair_of_special_values(with_kernel, dtype):
    @with_kernel(2)
    def _(comm):
        info = ml_dtypes.finfo(dtype)
        tiny = float(info.smallest_subnormal)
        positive = [0, tiny, 3 * tiny, float(info.tiny), 1, float(info.max), np.inf, np.nan]
        values = np.array(positive + [-value for value in positive]).astype(dtype)
        inputs = [np.tile(values, len(values)), np.repeat(values, len(values))]
        for op in ops_for(dtype):
            assert_same(comm.allreduce(inputs[comm.rank], op), reduced(inputs, op))
        zero = np.array([-0.0] * 100).astype(dtype)
        assert comm.allreduce(zero).tobytes() == zero.tobytes()


def test_any_byte_but_zero_is_true(with_kernel):
    @with_kernel(2)
    def _(comm):
        levels = np.array([0, 1, 2, 128, 255], np.uint8)
        inputs = [np.tile(levels, 100), np.repeat(levels, 100)]
        for op in ("sum", "prod", "min", "max"):
            result = comm.allreduce(inputs[comm.rank].view(bool), op)
            assert_same(result.view(np.uint8) != 0, reduced([x != 0 for x in inputs], op))


@pytest.mark.parametrize("count", [5, 3001, 700_001])
@pytest.mark.parametrize("op", ["min", "max"])
def test_nan_wins_whichever_rank_has_it(on_ranks, op, count):
    @on_ranks(5)
    def _(comm):
        inputs = samples(5, count, "float32")
        for rank, x in enumerate(inputs):
            x[rank::7] = np.nan
        assert_same(comm.allreduce(inputs[comm.rank], op), reduced(inputs, op))


@pytest.mark.parametrize("one_host", ["shm", "tcp"])
@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_one_host_sums_halves_in_float32_and_rounds_once(pool, one_host, dtype, size):
    @pool.on_ranks(one_host, size)
    def _(comm):
        for count in (7, 1001, 30_001, 600_001):
            inputs = noise(size, count, dtype)
            x, shared = inputs[comm.rank], comm.empty(count, dtype)
            for op in ("sum", "mean"):
                expected = reduced(inputs, op)
                assert_same(comm.allreduce(x, op), expected)
                assert_same(comm.reduce_scatter(x, op), np.array_split(expected, size)[comm.rank])
                if (total := comm.reduce(x, op, root=1)) is not None:
                    assert_same(total, expected)
                shared[:] = x
                assert_same(comm.allreduce(shared, op, out=shared), expected)


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX, ids=str)
def test_rounding_errors_are_bounded(on_ranks, dtype):
    @on_ranks(5)
    def _(comm):
        for count in (9, 5001, 200_001):
            inputs = noise(5, count, dtype)
            exact = np.array(inputs).astype(np.complex128)
            error = abs(comm.allreduce(inputs[comm.rank]).astype(np.complex128) - exact.sum(axis=0))
            assert (error <= 5 * float(ml_dtypes.finfo(dtype).eps) * abs(exact).sum(axis=0)).all()


@pytest.mark.parametrize("size", [2, 3, 5])
def test_all_ranks_and_runs_get_the_same_bits(new_job, transport, size):
    def digests(attempt):
        @new_job(size, transport).run
        def digest(comm):
            hashed = hashlib.sha256()
            for count in (3, 250, 5001, 300_001):
                for dtype in (*FLOATS, COMPLEX[0]):
                    x = noise(size, count, dtype)[comm.rank]
                    # Which NaN or which zero comes out depends on the order of the operands.
                    x[:2] = [np.nan, 0.0] if comm.rank % 2 else [-np.nan, -0.0]
                    time.sleep(0.002 * (comm.rank == attempt))
                    for op in ops_for(dtype):
                        hashed.update(call(comm, "allreduce", attempt == 0, x, op).tobytes())
            comm.barrier()
            return hashed.hexdigest()

        return digest

    assert len({*digests(0), *digests(1)}) == 1


@pytest.mark.parametrize("hosts", [(0, 1), (0, 1, 2, 3, 4), (0, 1, 0, 1, 1)], ids=str)
def test_a_float16_mean_between_hosts_does_not_overflow(pool, hosts):
    @pool.on_ranks("shm", len(hosts), connect=False)
    def _(rank):
        with commlib.init(transport="auto", host_id=str(hosts[rank])) as comm:
            # These are sent inline with the agreement, take halving, and take the ring.
            for count in (4, 20_001, 700_001):
                inputs = noise(comm.size, count, np.dtype("float16"))
                for x in inputs:
                    x[-3:] = 40000, -65504, 2.0**-24
                expected = reduced(inputs, "mean")
                assert list(expected[-3:]) == [40000, -65504, 2.0**-24]
                x = inputs[rank]
                assert_same(comm.allreduce(np.repeat(x, 2)[::2], "mean"), expected)
                assert_same(
                    comm.reduce_scatter(x, "mean"), np.array_split(expected, comm.size)[rank]
                )
                if (mean := comm.reduce(x, "mean", root=1)) is not None:
                    assert_same(mean, expected)
                assert_same(comm.allreduce(x, "mean", out=x), expected)
            # Around the largest value for which the ranks still add from host to host.
            limit = np.array(65504 / comm.size, "float16").view("int16")
            for value in np.arange(limit - 16, limit + 4, dtype="int16").view("float16"):
                mean = comm.allreduce(np.full(20_001, value), "mean")
                np.testing.assert_allclose(mean, value, rtol=2e-3)
            # One rank's large values are enough.
            x = np.full(20_001, 65504 if rank == 1 else 1000, "float16")
            exact = (65504 + 1000 * (comm.size - 1)) / comm.size
            assert_same(comm.allreduce(x, "mean"), np.full(20_001, exact, "float16"))
