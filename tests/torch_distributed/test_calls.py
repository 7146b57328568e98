"""Each call of `torch.distributed`, on three ranks."""

import functools
import threading
import time
from datetime import timedelta

import pytest

from commlib.errors import StillPendingError

torch = pytest.importorskip("torch")
dist = torch.distributed

RANKS = range(3)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def sample(rank, *shape, dtype="float32"):
    """Small multiples of three, so that every reduction is exact."""
    generator = torch.Generator().manual_seed(rank)
    return (3 * torch.randint(-2, 3, shape, generator=generator)).to(getattr(torch, dtype))


def strided(*shape):
    return torch.zeros(*shape, 2)[..., 0]


@pytest.fixture(params=["blocking", "wait", "future", "poll"])
def call(request):
    """Makes a call, and sees it to its end in one of the ways that PyTorch offers."""
    way = request.param

    def call(function, *args, **kwargs):
        work = function(*args, async_op=way != "blocking", **kwargs)
        if way == "wait":
            assert work.wait()
        elif way == "future":
            work.get_future().then(lambda future: future.value()).wait()
        elif way == "poll":
            while not work.is_completed():
                time.sleep(0.001)

    return call


def test_reductions(on_three, call):
    @on_three
    def _(rank):
        folds = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
        bits = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
        cases = [
            (getattr(dist.ReduceOp, name), functools.partial(functools.reduce, fold), dtype)
            for table, dtypes in [(folds, ["float32", "bfloat16", "int64"]), (bits, ["int32"])]
            for name, fold in table.items()
            for dtype in dtypes
        ]
        cases.append((dist.ReduceOp.AVG, lambda xs: sum(xs) / 3, "float64"))
        cases.append((dist.ReduceOp.AVG, lambda xs: sum(xs) // 3, "int64"))
        cases.append((dist._make_nccl_premul_sum(0.5), lambda xs: sum(xs) / 2, "float32"))
        for op, reference, dtype in cases:
            inputs = [sample(r, 6, 2, dtype=dtype) for r in RANKS]
            expected = reference(inputs)
            x = inputs[rank].clone()
            call(dist.all_reduce, x, op)
            same(x, expected)
            x = inputs[rank].clone()
            call(dist.reduce, x, 1, op)
            same(x, expected if rank == 1 else inputs[rank])
            out = x.new_empty(2, 2)
            call(dist.reduce_scatter_tensor, out, inputs[rank], op)
            same(out, expected.chunk(3)[rank])
            for rows in ([2, 2, 2], [1, 0, 5]):
                out = x.new_empty(rows[rank], 2)
                call(dist.reduce_scatter, out, list(inputs[rank].split(rows)), op)
                same(out, expected.split(rows)[rank])


def test_collectives_that_move_data(on_three, call):
    @on_three
    def _(rank):
        inputs = [sample(r, 6, 2) for r in RANKS]
        own = inputs[rank]
        for empty in (torch.zeros, strided):
            x = empty(6, 2).copy_(own)
            call(dist.broadcast, x, 2)
            same(x, inputs[2])

            for shape in [(18, 2), (3, 6, 2)]:
                call(dist.all_gather_into_tensor, out := empty(*shape), own)
                same(out, torch.cat(inputs).view(shape))
            call(dist.all_gather, outs := [empty(r, 2) for r in RANKS], own[:rank])
            same(outs, [inputs[r][:r] for r in RANKS])

            outs = [empty(6, 2) for _ in RANKS] if rank == 1 else None
            call(dist.gather, own, outs, 1)
            same(outs, inputs if rank == 1 else None)
            call(dist.scatter, out := empty(6, 2), inputs if rank == 2 else None, 2)
            same(out, own)

            call(dist.all_to_all_single, out := empty(6, 2), own)
            same(out, torch.cat([x.chunk(3)[rank] for x in inputs]))
            rows = [1, 0, 5]
            expected = [x.split(rows)[rank] for x in inputs]
            out = empty(3 * rows[rank], 2)
            call(dist.all_to_all_single, out, own, [rows[rank]] * 3, rows)
            same(out, torch.cat(expected))
            outs = [empty(rows[rank], 2) for _ in RANKS]
            call(dist.all_to_all, outs, list(own.split(rows)))
            same(outs, expected)
        call(dist.barrier)


def test_unusual_tensors(on_three, call):
    @on_three
    def _(rank):
        for dtype in (torch.float32, torch.complex64):
            call(dist.all_reduce, x := torch.tensor(rank + 1.0, dtype=dtype, requires_grad=True))
            assert x.item() == 6
        call(dist.all_reduce, x := torch.tensor([5, -5]) * (rank == 0), dist.ReduceOp.AVG)
        assert x.tolist() == [1, -1]
        call(dist.all_reduce, torch.empty(0, 3))
        call(dist.all_reduce, torch.empty(0, dtype=torch.int8), dist.ReduceOp.BOR)

        call(dist.broadcast, x := torch.full([2], rank).to(torch.float8_e4m3fn), 2)
        assert x.float().tolist() == [2, 2]

        with torch.inference_mode():
            call(dist.all_gather, outs := [torch.zeros(()) for _ in RANKS], torch.tensor(rank / 1))
        assert [out.item() for out in outs] == [0, 1, 2]

        # As FSDP does: the input is this rank's part of the output.
        out = torch.full([3, 50_000], rank)
        call(dist.all_gather_into_tensor, out, out[rank])
        same(out, torch.arange(3)[:, None].expand_as(out))

        inputs = [sample(r, 5, 2).relu() for r in RANKS]
        call(dist.all_reduce, x := inputs[rank].to_sparse(1))
        same(x.to_dense(), sum(inputs))


def test_autograd_does_not_see_a_write_as_with_gloo(on_three):
    @on_three
    def _(rank):
        x = torch.zeros(1, requires_grad=True)
        saved = x.exp()
        dist.all_reduce(saved)
        saved.backward()
        assert x.grad.item() == 3


def test_coalesced_calls(on_three):
    @on_three
    def _(rank):
        for device in (None, torch.device("cpu")):
            xs = [torch.tensor([rank]), torch.ones(2)]
            with dist._coalescing_manager(device=device, async_ops=True) as block:
                for x in xs:
                    dist.all_reduce(x)
            block.wait()
            assert [x.tolist() for x in xs] == [[3], [3, 3]]
        outs = [[torch.zeros(1), torch.zeros(2)] for _ in RANKS]
        dist.all_gather_coalesced(outs, [torch.full([n], rank * n / 1) for n in (1, 2)])
        assert [[x.tolist() for x in each] for each in outs] == [[[r], [2 * r] * 2] for r in RANKS]


def test_functional_collectives_and_dtensor(on_three):
    @on_three
    def _(rank):
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        mesh = dist.init_device_mesh("cpu", (3,))
        inputs = [sample(r, 6, 3) for r in RANKS]
        partial = DTensor.from_local(inputs[rank], mesh, [Partial()])
        same(partial.full_tensor(), sum(inputs))
        rows = partial.redistribute(mesh, [Shard(0)])
        same(rows.to_local(), sum(inputs).chunk(3)[rank])
        lazy = rows.redistribute(mesh, [Replicate()], async_op=True).to_local()
        dist.all_reduce(lazy)
        same(lazy + 0, 3 * sum(inputs))
        swapped = dist._functional_collectives.all_to_all_single(inputs[rank], None, None, mesh)
        same(swapped + 0, torch.cat([x.chunk(3)[rank] for x in inputs]))
        with pytest.raises(TypeError, match="DTensor has no memory"):
            dist.all_reduce(rows)


def test_objects(on_three):
    @on_three
    def _(rank):
        everything = [{"rank": r, "text": "x" * 1000 * r} for r in RANKS]
        dist.all_gather_object(got := [None] * 3, everything[rank])
        assert got == everything
        dist.gather_object(everything[rank], got := [None] * 3 if rank == 1 else None, 1)
        assert got == (everything if rank == 1 else None)
        dist.broadcast_object_list(got := [rank, everything[rank]], 2)
        assert got == [2, everything[2]]
        dist.scatter_object_list(got := [None], everything if rank == 0 else None, 0)
        assert got == [everything[rank]]
        if rank == 0:
            dist.send_object_list(everything, 2)
        if rank == 2:
            got = [None] * 3
            assert dist.recv_object_list(got, 0) == 0
            assert got == everything


def test_messages(on_three):
    @on_three
    def _(rank):
        left, right = (rank - 1) % 3, (rank + 1) % 3
        out = strided(100_000)
        batch = [dist.P2POp(dist.isend, sample(rank, 100_000), right)]
        for work in dist.batch_isend_irecv([*batch, dist.P2POp(dist.irecv, out, left)]):
            work.wait()
        same(out, sample(left, 100_000))

        for tag in (1, 2):
            dist.send(torch.tensor(tag), right, tag=tag)
        for tag in (2, 1):
            out = torch.tensor(0)
            assert dist.recv(out, left, tag=tag) == left
            assert out == tag

        work = dist.irecv(out, tag=3)
        with pytest.raises(RuntimeError, match="no message yet"):
            work.source_rank()
        dist.barrier()
        dist.send(torch.tensor(rank), right, tag=3)
        work.get_future().wait()
        assert work.source_rank() == out == left


@pytest.mark.skipif(torch.__version__ < "2.14", reason="the calls came with PyTorch 2.14")
def test_the_newest_calls(on_three):
    @on_three
    def _(rank):
        out = torch.zeros(3) if rank == 1 else None
        dist.gather_single(torch.tensor([rank / 1]), out, dst=1)
        same(out, torch.arange(3.0) if rank == 1 else None)
        dist.monitored_barrier(timeout=timedelta(seconds=30))


def test_subgroups(on_three):
    @on_three
    def _(rank):
        outer, alone = dist.new_group([0, 2], group_desc="outer"), dist.new_group([1])
        group = alone if rank == 1 else outer
        assert dist.get_backend(group) == group.name() == "commlib"
        dist.all_reduce(x := torch.tensor(rank + 1), group=group)
        assert x == (2 if rank == 1 else 4)
        if rank != 1:
            assert (group.rank(), group.size(), group.group_desc) == (rank // 2, 2, "outer")
            dist.broadcast(x := torch.tensor(rank), 2, group)
            assert x == 2
            assert dist.send(x, 0, group) is None if rank else dist.recv(x, group=group) == 2
        dist.destroy_process_group(group)
        dist.barrier()


def test_groups_share_the_threads_that_complete_futures(on_three):
    @on_three
    def _(rank):
        groups, before = [dist.new_group() for _ in range(20)], threading.active_count()
        for group in groups:
            future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
            assert torch.futures.wait_all([future]) == [[3]]
        assert threading.active_count() < before + 10
        for group in groups:
            dist.destroy_process_group(group)


def test_destroying_a_group_ends_its_futures(on_three):
    @on_three
    def _(rank):
        group = dist.new_group()
        never = dist.irecv(torch.zeros(1), (rank + 1) % 3, group).get_future()
        dist.destroy_process_group(group)
        assert never.done()
        with pytest.raises(RuntimeError, match="closed"):
            never.wait()


def test_a_call_does_not_wait_for_its_peers_and_a_timeout_breaks_nothing(on_three):
    @on_three
    def _(rank):
        x = torch.ones(1)
        if rank == 0:
            dist.recv(torch.zeros(1), 1)
        work = dist.all_reduce(x, async_op=True)
        if rank == 1:
            with pytest.raises(StillPendingError) as caught:
                work.wait(timedelta(seconds=0.2))
            assert 0 in caught.value.ranks
            assert not work.is_completed()
            dist.send(torch.zeros(1), 0)
        assert work.get_future().wait()[0] is work.result()[0] is x
        assert x == 3


def test_a_pending_future_holds_up_no_other(on_three):
    @on_three
    def _(rank):
        late = dist.irecv(torch.zeros(1), (rank - 1) % 3).get_future()
        early = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        assert torch.futures.wait_all([early]) == [[3]]
        dist.send(torch.ones(1), (rank + 1) % 3)
        assert torch.futures.wait_all([late]) == [[1]]
