"""Collectives on real NDArrays."""

import importlib

import numpy as np
import pytest
from harness import assert_same, reduced, samples

from commlib import MismatchError

mx = pytest.importorskip("mxnet", reason="MXNet has an environment of its own: make test-mxnet")
hvd = importlib.import_module("commlib.mxnet")


def nd(values, ctx=None):
    return mx.nd.array(values, ctx, getattr(values, "dtype", "float32"))


def test_allreduce_of_each_dtype(on_mxnet):
    @on_mxnet
    def _(rank):
        for dtype in ("float16", "float32", "float64", "uint8", "int8", "int32", "int64"):
            inputs = samples(3, (40, 50), dtype)
            x = nd(inputs[rank])
            assert_same(hvd.allreduce(x, average=False).asnumpy(), reduced(inputs))
            assert_same(x.asnumpy(), inputs[rank])
            assert hvd.allreduce_(x, op=hvd.Max) is x
            assert_same(x.asnumpy(), reduced(inputs, "max"))


def test_horovods_positional_arguments(on_mxnet):
    @on_mxnet
    def _(rank):
        everyone = hvd.global_process_set
        x = nd([rank + 1.0] * 3)
        assert hvd.allreduce(x)[0] == 2
        assert hvd.allreduce(x, None, "a", -1, 2, 5, everyone, hvd.Sum)[0] == 60
        assert hvd.allreduce_(x.copy(), False, "a", -1, 2, 5, everyone)[0] == 60
        assert hvd.reducescatter(x, hvd.Sum, "a", -1, everyone, 2, 5).asscalar() == 60
        assert hvd.broadcast(x, 1, "a", -1, everyone)[0] == 2
        assert hvd.allgather(x, "a", -1, everyone).shape == (9,)
        assert hvd.alltoall(x, None, "a", -1, everyone).asnumpy().tolist() == [1, 2, 3]
        assert x[0] == rank + 1


@pytest.mark.parametrize("device", ["cpu", "cpu_shared"])
def test_groups_and_uneven_rows(on_mxnet, device):
    """Arrays in shared memory take the path of those on a GPU."""

    @on_mxnet
    def _(rank):
        ctx = mx.Context(device)
        inputs = [samples(3, (4, 2), "float32"), samples(3, 2, "int32")]
        xs = [nd(each[rank], ctx) for each in inputs]
        sums = [reduced(each) for each in inputs]
        rows = [np.full((r, 2), r, np.int32) for r in range(3)]
        for results, expected in [
            (hvd.grouped_allreduce(xs, op=hvd.Sum), sums),
            (hvd.grouped_reducescatter(xs, hvd.Sum), [np.array_split(s, 3)[rank] for s in sums]),
            (hvd.grouped_allgather([nd(rows[rank], ctx)]), [np.concatenate(rows)]),
            ([hvd.broadcast_(nd(inputs[0][rank], ctx), 2)], [inputs[0][2]]),
            (hvd.grouped_allreduce_(xs, average=False), sums),
            (xs, sums),
            (hvd.grouped_allreduce([]), []),
        ]:
            for result, wanted in zip(results, expected, strict=True):
                assert result.context == ctx
                assert_same(result.asnumpy(), wanted)


def test_alltoall_with_splits(on_mxnet):
    @on_mxnet
    def _(rank):
        for splits in ([0, 1, 2], mx.nd.array([0, 1, 2])):
            rows, received = hvd.alltoall(nd(np.arange(3) + 10 * rank), splits)
            assert rows.asnumpy().tolist() == [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]][rank]
            assert_same(received.asnumpy(), np.full(3, rank, np.int32))


def test_numpy_like_arrays_keep_their_class(on_mxnet):
    @on_mxnet
    def _(rank):
        with mx.util.np_shape(), mx.util.np_array():
            mean, all_ = hvd.allreduce(mx.np.array(rank)), hvd.allgather(mx.np.array(rank))
            assert type(mean) is type(all_) is mx.np.ndarray
            assert (mean.shape, mean.item(), all_.tolist()) == ((), 1, [0, 1, 2])


def test_calls_wait_for_the_engine(on_mxnet):
    @on_mxnet
    def _(rank):
        x, identity = mx.nd.full((400, 400), rank), mx.nd.eye(400)
        for _ in range(5):
            x = mx.nd.dot(x, identity)
        x.wait_to_read()
        readers = [mx.nd.dot(x, identity) for _ in range(5)]
        hvd.allreduce_(x, op=hvd.Sum)
        assert np.all(readers[-1].asnumpy() == rank)
        assert np.all(hvd.allreduce(mx.nd.dot(x, identity), op=hvd.Sum).asnumpy() == 9)


def test_slices_and_blocked_layouts(on_mxnet):
    @on_mxnet
    def _(rank):
        x = mx.nd.ones((3, 2))
        hvd.allreduce_(x[1:2], op=hvd.Sum)
        assert x.asnumpy().tolist() == [[1, 1], [3, 3], [1, 1]]

        def convolve():
            data, weight = samples(2, (32, 32, 4, 4), "float32")
            options = {"kernel": (4, 4), "pad": (1, 1), "num_filter": 32, "no_bias": True}
            return mx.nd.Convolution(nd(data), nd(weight), **options)

        assert_same(hvd.allgather(convolve()).asnumpy()[:32], convolve().asnumpy())


def test_errors_leave_the_job_working(on_mxnet):
    @on_mxnet
    def _(rank):
        x = mx.nd.ones((3, 1))
        for error, message, fn in [
            (MismatchError, "'loss'", lambda: hvd.allreduce(mx.nd.ones(rank + 1), name="loss")),
            (ValueError, "not both", lambda: hvd.allreduce(x, average=True, op=hvd.Sum)),
            (TypeError, "must be an MXNet NDArray", lambda: hvd.allreduce(np.ones(1))),
            (TypeError, "not one NDArray", lambda: hvd.grouped_allreduce(x)),
            (TypeError, "is sparse", lambda: hvd.allreduce(x.tostype("row_sparse"))),
            (ValueError, "whole numbers", lambda: hvd.alltoall(x, [0.5, 0.5, 2])),
            (ValueError, "root_rank", lambda: hvd.broadcast(x, 3)),
        ]:
            with pytest.raises(error, match=message):
                fn()
        assert hvd.allreduce(x, op=hvd.Sum)[0] == 3


@pytest.mark.parametrize("name", [None, "x"])
def test_an_argument_that_one_rank_rejects_fails_the_call_on_all(on_mxnet, name):
    @on_mxnet
    def _(rank):
        x = nd([[1], [1], [1]])
        for call in (
            lambda y: hvd.allreduce(y, name=name),
            lambda y: hvd.reducescatter(y, name=name),
            lambda y: hvd.allgather(y, name),
            lambda y: hvd.broadcast(y, 0, name),
            lambda y: hvd.alltoall(y, name=name),
            lambda y: hvd.broadcast_parameters({"w": y}),
        ):
            for bad in (x.tostype("row_sparse"), [1]):
                with pytest.raises(TypeError if rank == 1 else MismatchError):
                    call(bad if rank == 1 else x)
                call(x)
