"""Every call on CUDA arrays gives what NumPy gives."""

import asyncio
import contextlib

import gpu_arrays as gpu
import numpy as np
import pytest
from harness import (
    BFLOAT16,
    DTYPES,
    FLOATS,
    assert_same,
    call,
    ops_for,
    reduced,
    sample,
    samples,
)

from commlib import ANY, wait_all

LAYOUTS = {
    "plain": lambda a: a[:6, :5],
    "rows": lambda a: a[1:7],
    "transposed": lambda a: a[:5, :6].T,
    "reversed": lambda a: a[::-2, ::-1],
}
blocking_or_not = pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "request"])


def test_every_dtype_and_reduction(on_gpus):
    @on_gpus
    def _(comm):
        for dtype in DTYPES:
            inputs = samples(comm.size, (67, 3), dtype)
            x = gpu.array(inputs[comm.rank])
            for op in ops_for(dtype):
                expected = reduced(inputs, op)
                assert_same(comm.allreduce(x, op).numpy(), expected)
                mine = np.array_split(expected, comm.size)[comm.rank]
                assert_same(comm.reduce_scatter(x, op).numpy(), mine)
                root = comm.size - 1
                result = comm.reduce(x, op, root=root)
                assert (result is None) == (comm.rank != root)
                if result is not None:
                    assert_same(result.numpy(), expected)
            assert_same(x.numpy(), inputs[comm.rank])


@blocking_or_not
@pytest.mark.parametrize("rows", [0, 1, 6, 7, 60_001])
def test_every_collective(on_gpus, rows, blocking):
    @on_gpus
    def _(comm):
        rank, size, root = comm.rank, comm.size, comm.size // 2

        def result(name, *args, **kwargs):
            value = call(comm, name, blocking, *args, **kwargs)
            return None if value is None else value.numpy()

        for dtype in ("float32", "int16"):
            inputs = samples(size, (rows, 5), dtype)
            x, total, joined = gpu.array(inputs[rank]), reduced(inputs), np.concatenate(inputs)
            assert_same(result("allreduce", x), total)
            assert_same(result("reduce_scatter", x), np.array_split(total, size)[rank])
            assert_same(result("allgather", x), joined)
            assert_same(result("scatter", x, root=root), np.array_split(inputs[root], size)[rank])
            mine = np.concatenate([np.array_split(each, size)[rank] for each in inputs])
            assert_same(result("alltoall", x), mine)
            for name, expected in (("gather", joined), ("reduce", total)):
                value = result(name, x, root=root)
                assert (value is None) == (rank != root)
                if rank == root:
                    assert_same(value, expected)
            assert call(comm, "broadcast", blocking, x, root=root) is x
            assert_same(x.numpy(), inputs[root])
            assert call(comm, "allreduce", blocking, x, out=x) is x
            assert_same(x.numpy(), reduced([inputs[root]] * size))


def test_uneven_sizes(on_gpus):
    @on_gpus
    def _(comm):
        rank, size = comm.rank, comm.size
        inputs = [sample((r * 700, 3), "float64", r) for r in range(size)]
        x = gpu.array(inputs[rank])
        assert_same(comm.allgather(x).numpy(), np.concatenate(inputs))
        gathered = comm.gather(x)
        if rank == 0:
            assert_same(gathered.numpy(), np.concatenate(inputs))

        splits = [[(3 * source + 5 * to) % 7 for to in range(size)] for source in range(size)]
        inputs = [sample((sum(splits[r]), 2), "int8", r) for r in range(size)]
        parts = [np.split(inputs[r], np.cumsum(splits[r])[:-1])[rank] for r in range(size)]
        result = comm.alltoall(gpu.array(inputs[rank]), splits=splits[rank])
        assert_same(result.numpy(), np.concatenate(parts))


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_splits_that_leave_some_ranks_nothing(on_gpus, dtype):
    @on_gpus
    def _(comm):
        for first in (0, 1):
            splits = [(first + r) % 2 * (700 + r) for r in range(comm.size)]
            inputs = samples(comm.size, (sum(splits), 3), dtype)
            x, cuts = gpu.array(inputs[comm.rank]), np.cumsum(splits)[:-1]
            total = comm.reduce_scatter(x, splits=splits)
            assert_same(total.numpy(), np.split(reduced(inputs), cuts)[comm.rank])
            assert_same(
                comm.scatter(x, splits=splits).numpy(), np.split(inputs[0], cuts)[comm.rank]
            )


@pytest.mark.parametrize("count", [3, 100_000])
def test_scan(on_gpus, count):
    @on_gpus
    def _(comm):
        inputs = samples(comm.size, count, "float32")
        x = gpu.array(inputs[comm.rank])
        assert_same(comm.scan(x).numpy(), reduced(inputs[: comm.rank + 1]))
        assert comm.scan(x, exclusive=True, out=x) is x
        assert_same(x.numpy(), reduced([np.zeros(count, "float32"), *inputs[: comm.rank]]))


@pytest.mark.parametrize("count", [3, 100_000])
def test_sendrecv_probe_cancel_and_await(on_gpus, count):
    async def outcome(request):
        return await request

    @on_gpus
    def _(comm):
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        inputs = samples(comm.size, (count, 2), "float32")
        x, out = gpu.array(inputs[comm.rank]), gpu.array(np.zeros((count, 2), "float32"))
        assert comm.irecv(out, ANY, ANY).cancel()
        comm.barrier()
        sends = [comm.isend(x, after, tag) for tag in (5, 4)]
        assert comm.probe() == (before, 5, np.float32, (count, 2))
        assert_same(comm.recv(None, ANY, ANY), inputs[before])
        assert_same(asyncio.run(outcome(comm.irecv(out, ANY, ANY))).numpy(), inputs[before])
        wait_all(sends)
        bare = gpu.array(inputs[comm.rank], gpu.BareArray)  # of which no copy can be made
        out = gpu.array(np.zeros((count, 2), "float32"))
        assert_same(comm.sendrecv(bare, after, out, before).numpy(), inputs[before])
        assert comm.sendrecv(x, after, x, before) is x
        assert_same(x.numpy(), inputs[before])


def test_a_scalar(on_gpus):
    @on_gpus
    def _(comm):
        x = gpu.array(np.float32(comm.rank + 1))
        assert_same(comm.allreduce(x, "max").numpy(), np.array(comm.size, "float32"))
        assert_same(comm.allgather(x).numpy(), np.arange(1, comm.size + 1, dtype="float32"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_arrays_leave_their_gaps_alone(on_gpus, layout):
    @on_gpus
    def _(comm):
        cut = LAYOUTS[layout]
        for dtype in ("uint8", "float16", "float32", "complex128"):
            inputs = samples(comm.size, (12, 7), dtype)
            views = [cut(each) for each in inputs]
            whole = gpu.array(inputs[comm.rank])
            x = whole.view(cut)
            assert_same(comm.allgather(x).numpy(), np.concatenate(views))

            expected = inputs[comm.rank].copy()
            cut(expected)[...] = reduced(views)
            comm.allreduce(x, out=x)
            assert_same(whole.numpy(), expected)

            whole = gpu.array(inputs[comm.rank])
            cut(expected)[...] = views[0]
            comm.broadcast(whole.view(cut))
            assert_same(whole.numpy(), expected)


def test_out_overlaps_the_input(on_gpus):
    @on_gpus
    def _(comm):
        inputs = samples(comm.size, 1000, "int32")
        whole = gpu.array(inputs[comm.rank])
        out = comm.allreduce(whole.view(lambda a: a[:900]), out=whole.view(lambda a: a[100:]))
        assert_same(out.numpy(), reduced(inputs)[:900])

        whole = gpu.array(inputs[comm.rank])
        out = whole.view(lambda a: a[: 100 * comm.size])
        comm.allgather(whole.view(lambda a: a[50:150]), out=out)
        assert_same(out.numpy(), np.concatenate([each[50:150] for each in inputs]))


def test_a_nan_wins_min_and_max(on_gpus):
    @on_gpus
    def _(comm):
        for dtype in FLOATS:
            inputs = samples(comm.size, 50, dtype)
            for r, each in enumerate(inputs):
                each[r] = np.nan
            for op in ("min", "max"):
                result = comm.allreduce(gpu.array(inputs[comm.rank]), op)
                assert_same(result.numpy(), reduced(inputs, op))


def test_a_mean_of_16_bit_floats_has_no_bias_and_does_not_overflow(on_gpus):
    @on_gpus
    def _(comm):
        # Every sum of these is exact, but their product with a rounded third is not a third.
        for values in (np.arange(64).astype(BFLOAT16), np.arange(0, 64000, 128).astype("float16")):
            assert_same(comm.allreduce(gpu.array(values), "mean").numpy(), values)
            part = comm.reduce_scatter(gpu.array(values), "mean")
            assert_same(part.numpy(), np.array_split(values, comm.size)[comm.rank])


def test_scatter_with_only_an_out_off_the_root(on_gpus):
    @on_gpus
    def _(comm):
        values = sample((4 * comm.size, 3), "float32")
        out = gpu.empty((4, 3), "float32")
        assert comm.scatter(None if comm.rank else gpu.array(values), out=out) is out
        assert_same(out.numpy(), np.array_split(values, comm.size)[comm.rank])


def test_scatter_with_nothing_cannot_guess_the_kind_of_array(machine):
    @machine.on_ranks(2, False, "shm")
    def _(comm):
        if comm.rank == 0:
            assert_same(comm.scatter(gpu.array(np.arange(4))).numpy(), np.arange(2))
        else:
            with pytest.raises(TypeError, match="pass one as x or out"):
                comm.scatter(None)
        assert comm.allreduce(gpu.array(1)).numpy() == 2


def test_scatter_with_nothing_takes_the_ranks_own_device_in_a_subgroup(machine):
    @machine.new_job(3).run
    def _(comm):
        with comm.split(comm.rank > 0) as group:
            with pytest.raises(TypeError) if group.rank else contextlib.nullcontext():
                group.scatter(None if group.rank else gpu.array(np.arange(4)))
            assert group.allreduce(gpu.array(1)).numpy() == group.size


def test_an_array_that_has_only_dlpack(on_gpus):
    @on_gpus
    def _(comm):
        inputs = samples(comm.size, 300, "float32")
        with gpu.new_stream():
            x = gpu.array(inputs[comm.rank], gpu.BareArray)
            with pytest.raises(TypeError, match="pass out"):
                comm.allreduce(x)
            # Its stream cannot be made to wait, so the call itself must.
            assert_same(comm.allreduce(x, out=x).numpy(), reduced(inputs))


def test_a_subgroup_and_the_cpu_in_between(on_gpus):
    @on_gpus
    def _(comm):
        members = [r for r in range(comm.size) if r % 2 == comm.rank % 2]
        with comm.split(comm.rank % 2) as group:
            x = gpu.array(np.full(10, comm.rank))
            requests = [comm.iallreduce(x), comm.iallreduce(np.ones(3)), group.iallreduce(x)]
            everyone, on_cpu, some = (request.wait(60) for request in requests)
            assert_same(everyone.numpy(), np.full(10, sum(range(comm.size))))
            assert_same(on_cpu, np.full(3, float(comm.size)))
            assert_same(some.numpy(), np.full(10, sum(members)))
