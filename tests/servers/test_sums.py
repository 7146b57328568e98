"""Sums through the servers, over each transport."""

import numpy as np
import pytest
from harness import DTYPES, FLOATS, assert_same, reduced, samples
from serving import count_pieces

from commlib import MismatchError
from commlib.training import basics, collectives
from commlib.training.basics import Average, Max, Sum
from commlib.training.servers.client import ServerClient


def allreduce(x, **options):
    return collectives.allreduce([x], **options).wait()[0]


def test_every_dtype_and_size_gives_numpys_result(served):
    @served
    def _(rank):
        assert (basics.rank(), basics.size()) == (rank, 3)
        for dtype in DTYPES:
            for shape in ((), (0, 3), (7,), (10_007, 3)):
                inputs = samples(3, shape, dtype)
                assert_same(allreduce(inputs[rank], op=Sum), reduced(inputs))
                assert_same(inputs[rank], samples(3, shape, dtype)[rank])
                if dtype in FLOATS or dtype.kind == "c":
                    assert_same(allreduce(inputs[rank]), reduced(inputs, "mean"))


def test_a_host_pushes_a_tensor_once_in_small_pieces(served, transport):
    @served
    def sent(rank):
        sent, inputs = count_pieces(), samples(3, 5_000_000, "float32")
        x = inputs[rank].copy()
        assert allreduce(x, outs=[x], op=Sum) is x
        assert_same(x, reduced(inputs))
        return sent

    pushed = [20_000_000, 20_000_000, 0 if transport == "mixed" else 20_000_000]
    assert [sum(each) for each in sent] == pushed
    assert max(sent[0]) <= 260 << 10


def test_the_bits_do_not_depend_on_who_comes_first(served, transport):
    @served
    def _(rank):
        import time

        inputs = [np.random.default_rng(r).standard_normal(300_000, "float32") for r in range(3)]
        order = [0, 2, 1] if transport == "mixed" else [0, 1, 2]  # a host's own come first
        client = basics.global_process_set.negotiator().servers
        for late in range(3):

            def stream(tag, chunks, late=late):
                time.sleep(0.03 * (rank == late))
                ServerClient.stream(client, tag, chunks)

            client.stream = stream
            assert_same(allreduce(inputs[rank], op=Sum), reduced([inputs[r] for r in order]))


def test_odd_layouts_groups_and_scaling(served):
    @served
    def _(rank):
        inputs = samples(3, (300, 200), "float32")
        x, total = inputs[rank], reduced(inputs)
        assert_same(allreduce(x.T[::-1], op=Sum), total.T[::-1])
        assert_same(allreduce(x.astype(">f4"), op=Sum), total)
        strided = x.copy()
        allreduce(strided[:, ::2], outs=[strided[:, ::2]], op=Sum, prescale=2, postscale=4)
        assert_same(strided[:, ::2], 8 * total[:, ::2])
        assert_same(strided[:, 1::2], x[:, 1::2])
        group = collectives.allreduce([x, np.array([rank, 7]), x[0]], op=Average).wait()
        for result, wanted in zip(group, [total / 3, np.array([1, 7]), total[0] / 3], strict=True):
            assert_same(result, wanted)
        largest = np.full(5000, 60_000, "float16")  # whose sum has no float16
        assert_same(allreduce(largest), largest)


def test_a_mismatch_is_named_on_every_rank_and_the_servers_go_on(served):
    @served
    def _(rank):
        with pytest.raises(MismatchError, match=r"(?s)'w'.*float32\[50000\].*float32\[50001\]"):
            allreduce(np.ones(50_000 + (rank == 2), "float32"), name="w")
        with pytest.raises(TypeError if rank == 1 else MismatchError, match="dtype object"):
            allreduce(np.ones(3, object if rank == 1 else float))
        assert_same(allreduce(np.ones(50_000), op=Sum), np.full(50_000, 3.0))


@pytest.mark.parametrize("joiner", [0, 2])
def test_a_rank_that_has_joined_adds_zeros(served, joiner):
    @served
    def _(rank):
        if rank != joiner:
            assert_same(allreduce(np.full(70_000, 3.0)), np.full(70_000, 2.0))
        assert collectives.join().wait() != joiner


def test_subsets_and_other_reductions_leave_the_servers_out(served):
    @served
    def _(rank):
        pair, sent = basics.add_process_set([1, 2]), count_pieces()
        x = np.full(70_000, rank + 1.0)
        if rank:
            assert_same(allreduce(x, op=Sum, process_set=pair), np.full(70_000, 5.0))
        assert_same(allreduce(x, op=Max), np.full(70_000, 3.0))
        assert not sent


def test_the_highest_priority_goes_first(served):
    @served
    def orders(rank):
        sent = count_pieces()
        waiting = [
            collectives.allreduce([np.ones(size)], name=str(size), priority=priority)
            for size, priority in [(1, 0), (2, 5), (3, -1), (4, 2)]
        ]
        for operation in waiting:
            operation.wait()
        return [size // 8 for size in sent]

    assert orders[0] == [2, 4, 1, 3]
