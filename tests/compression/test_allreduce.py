"""The compressed allreduce, with no optimizer."""

import io
import pickle
import warnings

import numpy as np
import pytest
from harness import BFLOAT16, assert_same

from benchmarks.compression.definitions import round_trip
from commlib import MismatchError
from commlib.training.compression import Dithering as Dither
from commlib.training.compression import Lossy, LossyCompressor, MinMax, OneBit, RandomK, TopK

CODECS = [OneBit(), TopK(0.05), RandomK(0.05), Dither(3), MinMax()]
COUNT = 3 * 6144


@pytest.fixture(scope="module", params=["mixed"])
def transport(request):
    return request.param


def gradient(rank, step=0, count=COUNT):
    return np.random.default_rng([rank, step]).standard_normal(count, np.float32)


def mean(size, step=0, count=COUNT):
    return np.mean([gradient(rank, step, count) for rank in range(size)], axis=0, dtype=float)


@pytest.mark.parametrize("codec", [OneBit(), TopK(0.125), MinMax()], ids=repr)
def test_it_follows_a_simulation(on_ranks, codec):
    @on_ranks(3)
    def results(comm):
        compressor = LossyCompressor(codec, momentum=0.5)
        return [compressor.allreduce(comm, gradient(comm.rank, s), "sum") for s in range(4)]

    def lossy(x):
        return np.concatenate([round_trip(codec, shard) for shard in np.split(x, 3)])

    velocities, residuals = np.zeros((2, 3, COUNT), np.float32)
    owned = np.zeros(COUNT, np.float32)
    for step in range(4):
        for rank in range(3):
            velocities[rank] = velocities[rank] * 0.5 + gradient(rank, step)
            residuals[rank] += velocities[rank] * 0.5 + gradient(rank, step)
            sent = lossy(residuals[rank])
            residuals[rank] -= sent
            owned += sent
        expected = lossy(owned)
        owned -= expected
        for each in results:
            np.testing.assert_array_equal(each[step], expected)


@pytest.mark.parametrize("codec", CODECS, ids=repr)
@pytest.mark.parametrize("count", [1, 700, 20_001])
def test_all_get_the_same_bits_and_nothing_is_lost(on_ranks, codec, count):
    @on_ranks(3)
    def results(comm):
        compressor = LossyCompressor(codec, error_feedback=True, min_bytes=0)
        sent = [compressor.allreduce(comm, gradient(comm.rank, s, count)) for s in range(5)]
        return np.array(sent), compressor.state_dict()

    assert len({sent.tobytes() for sent, _ in results}) == 1
    held = np.mean([state["residual/tensor"] for _, state in results], axis=0)
    held += np.concatenate([state["owned/tensor"] for _, state in results])
    expected = sum(mean(3, step, count) for step in range(5))
    np.testing.assert_allclose(results[0][0].sum(axis=0) + held, expected, atol=1e-4)


def test_the_random_codecs_draw_anew_each_step(on_ranks):
    @on_ranks(3)
    def _(comm):
        x, dithering = gradient(comm.rank), Lossy.dithering(3)
        errors = np.array([dithering.allreduce(comm, x) - mean(3) for _ in range(25)])
        assert errors.mean(axis=0).std() < 0.22 * errors.std()
        # All ranks pick the same values, even one that has lost count of the steps.
        picks = []
        random = Lossy.randomk(0.1, error_feedback=False)
        for _ in range(3):
            if comm.rank == 1:
                random = Lossy.randomk(0.1, error_feedback=False)
            result = random.allreduce(comm, x)
            picks.append(np.flatnonzero(result))
            np.testing.assert_allclose(result[picks[-1]], mean(3)[picks[-1]], atol=1e-6)
        assert len({pick.tobytes() for pick in picks}) == 3


def test_a_group_of_mixed_types_and_layouts(on_ranks):
    @on_ranks(3)
    def _(comm):
        dtypes = ["float16", BFLOAT16, "float32", "float64"]
        large = [gradient(comm.rank, count=40_000).reshape(100, -1).astype(t).T for t in dtypes]
        small = [np.full(s, comm.rank + 1, t) for s in ((), (0, 2), (5,)) for t in dtypes]
        tensors = [*large, *small, np.array([1 + 2.0**-40])]
        names = [str(i) for i in range(len(tensors))]
        before = [x.copy() for x in tensors]
        results = Lossy.minmax().grouped_allreduce(comm, tensors, names=names, factor=2)
        for x, copy in zip(tensors, before, strict=True):
            assert_same(x, copy)
        for x, result in zip(large, results, strict=False):
            assert result.dtype == x.dtype
            expected = 2 * mean(3, count=40_000).reshape(100, -1).T
            np.testing.assert_allclose(result.astype(float), expected, atol=0.1)
        for x, result in zip(small, results[len(large) :], strict=False):
            assert_same(result, np.full(x.shape, 4, x.dtype))
        assert results[-1] == 2 + 2.0**-39
        Lossy.minmax().grouped_allreduce(comm, tensors, names=names, outs=tensors, factor=2)
        for x, result in zip(tensors, results, strict=True):
            assert_same(x, result)


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_a_nan_reaches_all_and_leaves_no_trace(on_ranks, codec):
    @on_ranks(3)
    def _(comm):
        compressor = LossyCompressor(codec, error_feedback=True, momentum=0.9)

        def reduce(*tensors):
            return compressor.grouped_allreduce(comm, tensors, names=["large", "small"])

        x = gradient(comm.rank)
        reduce(x, x[:9])
        before = compressor.state_dict()
        for bad in (np.nan, np.inf):
            nonfinite = x.copy()
            nonfinite[5] = bad if comm.rank == 2 else 0
            large, small = reduce(nonfinite, nonfinite[:9])
            assert np.isnan(large).all()
            assert not np.isfinite(small[5])
        for key, value in compressor.state_dict().items():
            assert key.startswith("place/") or np.array_equal(value, before[key])
        # Finite values, which overflow on the way.
        assert np.isnan(reduce(np.full_like(x, 3e38 * (comm.rank == 1)), x[:9])[0]).all()
        assert all(np.isfinite(value).all() for value in compressor.state_dict().values())
        assert np.isfinite(reduce(x, x[:9])[0]).all()


def test_ranks_that_disagree_are_told(on_ranks):
    @on_ranks(3)
    def _(comm):
        x, is_odd = gradient(comm.rank), comm.rank == 1
        with pytest.raises(MismatchError, match=r"(?s)topk\(k=0.01,.*rank 1 +topk\(k=0.02,"):
            Lossy.topk(0.02 if is_odd else 0.01).allreduce(comm, x)
        with pytest.raises(MismatchError, match=r"(?s)minmax\(.*rank 1 +onebit\("):
            (Lossy.onebit() if is_odd else Lossy.minmax()).allreduce(comm, x)
        with pytest.raises(MismatchError, match=r"rank 1 .*float32\[18431\]"):
            Lossy.onebit().allreduce(comm, x[is_odd:])
        with pytest.raises(TypeError if is_odd else MismatchError, match="but bias is int64"):
            Lossy.onebit().allreduce(comm, x.astype(int) if is_odd else x, name="bias")
        with pytest.raises(ValueError, match="op must be 'mean' or 'sum', not 'max'"):
            Lossy.onebit().allreduce(comm, x, "max")
        names = ["a", "b"][: 1 + is_odd]
        with pytest.raises(MismatchError, match=r"rank 1 .*\], float32"):
            Lossy.onebit().grouped_allreduce(comm, [x] * len(names), names=names)
        with pytest.raises(MismatchError, match="barrier"):
            comm.barrier() if is_odd else Lossy.onebit().allreduce(comm, x)
        np.testing.assert_allclose(Lossy.minmax().allreduce(comm, x), mean(3), atol=0.05)


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_a_restored_compressor_goes_on_with_the_same_bits(on_ranks, codec):
    @on_ranks(3)
    def _(comm):
        first, second = (LossyCompressor(codec, momentum=0.9) for _ in range(2))
        x, file = gradient(comm.rank), io.BytesIO()
        first.allreduce(comm, x, name="layer/weight")
        np.savez(file, **first.state_dict())
        file.seek(0)
        second.load_state_dict(np.load(file))
        for _ in range(2):
            assert_same(*(each.allreduce(comm, x, name="layer/weight") for each in (first, second)))


def test_residuals_belong_to_one_rank_of_one_size(on_ranks):
    @on_ranks(3)
    def _(comm):
        x, used = gradient(comm.rank), Lossy.onebit()
        used.allreduce(comm, x)
        states = comm.allgather_object(used.state_dict())
        with comm.split(comm.rank // 2) as fewer:
            with pytest.warns(UserWarning, match=f"made on rank {comm.rank} of 3, and this is"):
                result = used.allreduce(fewer, x)
            assert_same(result, Lossy.onebit().allreduce(fewer, x))
            if fewer.size == 1:
                assert_same(result, x)
        used.load_state_dict(states[comm.rank - 1])
        with pytest.warns(UserWarning, match=f"this is rank {comm.rank} of 3"):
            assert_same(used.allreduce(comm, x), Lossy.onebit().allreduce(comm, x))
        with pytest.warns(UserWarning, match="had 18432 values and now has 18431"):
            used.allreduce(comm, x[1:])
        with warnings.catch_warnings(action="error"):
            used.allreduce(comm, x[1:])


def test_a_bad_state_changes_nothing():
    good = {"version": 1, "place/w": [2, 0, 2, 7], "residual/w": np.ones(2, np.float32)}
    compressor = Lossy.onebit()
    compressor.load_state_dict(good)
    for state, text in [
        ({}, "no 'version'"),
        ({**good, "version": 2}, "has version 2, but this commlib reads 1"),
        ({**good, "place/w": [3, 0, 2, 7]}, "damaged at 'residual/w'"),
        ({**good, "residual/w": np.full(2, np.nan, np.float32)}, "damaged at 'residual/w'"),
        ({**good, "owned/v": np.ones(2, np.float32)}, "damaged at 'owned/v'"),
    ]:
        with pytest.raises(ValueError, match=text):
            compressor.load_state_dict(state)
        np.testing.assert_equal(compressor.state_dict(), good)


def test_a_pickle_has_the_options_and_not_the_state():
    compressor = Lossy.dithering(3, "natural", momentum=0.5)
    compressor.load_state_dict({"version": 1, "place/w": [2, 0, 2, 7]})
    copy = pickle.loads(pickle.dumps(compressor))
    assert copy.method == compressor.method
    assert list(copy.state_dict()) == ["version"]


def test_a_rank_sends_under_twice_the_compressed_size(new_cluster, new_job):
    count, hosts = 1 << 21, new_cluster(6).hosts
    job = new_job(6, "tcp", hosts)
    job.run(lambda comm: comm.alltoall(np.zeros(6)))  # which opens the connections
    for codec in CODECS:
        before = [host.bytes_sent() for host in hosts]

        def reduce(comm, codec=codec):
            LossyCompressor(codec).allreduce(comm, gradient(comm.rank, count=count))

        job.run(reduce)
        for host, start in zip(hosts, before, strict=True):
            assert codec.size(count) < host.bytes_sent() - start < 2 * codec.size(count)
