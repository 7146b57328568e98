"""Results that would be stale, misplaced or wrapped around with no error."""

import time
from datetime import timedelta

import numpy as np
import pytest
from harness import INTEGERS, samples

from commlib.errors import CommError, MismatchError, StillPendingError

torch = pytest.importorskip("torch")
dist = torch.distributed


def start_calls(rank, group=None):
    """Start calls that copy their results into place, drop their works, and return a check."""
    parts, exchanged = list(torch.zeros(3, 1)), list(torch.zeros(3, 1))
    mean, bits = torch.tensor([3 * rank]), torch.tensor([1 << rank])
    options = {"group": group, "async_op": True}
    dist.all_gather(parts, torch.tensor([1.0 + rank]), **options)
    dist.all_to_all(exchanged, list(torch.full((3, 1), 4.0 + rank)), **options)
    dist.all_reduce(mean, dist.ReduceOp.AVG, **options)
    dist.all_reduce(bits, dist.ReduceOp.BOR, **options)
    return lambda: torch.cat([*parts, *exchanged, mean, bits]).tolist() == [1, 2, 3, 4, 5, 6, 3, 7]


ENDINGS = {
    "barrier": lambda group: dist.barrier(group),
    "asynchronous barrier": lambda group: dist.barrier(group, async_op=True).wait(),
    "future": lambda group: dist.barrier(group, async_op=True).get_future().wait(),
    "a later collective": lambda group: dist.all_reduce(torch.ones(1), group=group),
    "a wait for a later one": lambda group: dist.all_reduce(
        torch.ones(1), group=group, async_op=True
    ).wait(),
    "destroy": dist.destroy_process_group,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_earlier_calls_are_completed(on_three, ending):
    @on_three
    def _(rank):
        group = dist.new_group()
        time.sleep(0.05 * rank)
        has_results = start_calls(rank, group)
        ENDINGS[ending](group)
        assert has_results()
        if ending != "destroy":
            dist.destroy_process_group(group)


def test_an_earlier_call_does_not_overwrite_a_later_ones_result(on_three):
    @on_three
    def _(rank):
        parts = list(torch.zeros(3, 1))
        time.sleep(0.05 * rank)
        dist.all_gather(parts, torch.ones(1), async_op=True)
        dist.all_gather(parts, torch.full((1,), 2.0))
        dist.barrier()
        assert torch.cat(parts).tolist() == [2, 2, 2]


def test_a_barrier_raises_an_error_that_nobody_has_waited_for(on_three):
    @on_three
    def _(rank):
        dist.all_reduce(torch.ones(1 + rank), async_op=True)
        dist.all_reduce(torch.ones(1))
        with pytest.raises(MismatchError, match=r"float32\[3\]"):
            dist.barrier()
        dist.barrier()


def test_destroying_a_group_does_not_wait_for_a_call_that_was_given_up(on_three):
    @on_three
    def _(rank):
        group = dist.new_group()
        if rank == 0:
            with pytest.raises(StillPendingError):
                dist.barrier(group, async_op=True).wait(timedelta(seconds=0.05))
            dist.destroy_process_group(group)
        dist.barrier()
        if rank != 0:
            dist.destroy_process_group(group)


def _parts(*counts):
    return [torch.zeros(count) for count in counts]


# Rank r sends r + 1 elements to each. The totals agree, but rank 0 expects 1, 3 and 2.
MISPLACED = {
    "all_to_all_single": lambda rank, counts: dist.all_to_all_single(
        torch.zeros(6), torch.ones(3 * rank + 3), counts, [rank + 1] * 3
    ),
    "all_to_all": lambda rank, counts: dist.all_to_all(_parts(*counts), _parts(*[rank + 1] * 3)),
    "all_gather": lambda rank, counts: dist.all_gather(_parts(*counts), torch.ones(rank + 1)),
    "gather": lambda rank, counts: dist.gather(
        torch.ones(rank + 1), None if rank else _parts(*counts)
    ),
}


@pytest.mark.parametrize("name", MISPLACED)
def test_the_size_from_each_peer_is_compared_with_what_it_sends(on_three, name):
    @on_three
    def _(rank):
        with pytest.raises(MismatchError, match="expects 3 from rank 1 but is sent 2"):
            MISPLACED[name](rank, [1, 2, 3] if rank else [1, 3, 2])
        MISPLACED[name](rank, [1, 2, 3])


def test_the_rest_of_a_failed_call_pairs_with_no_later_one(on_three):
    @on_three
    def _(rank):
        group, x = dist.new_group(), torch.ones(2)
        if rank == 0:
            with pytest.raises(CommError):
                dist.all_reduce(torch.ones(5), group=group)
            with pytest.raises(CommError):
                dist.all_reduce(x, group=group)
        else:
            work = group.allreduce_coalesced([torch.ones(1), x], dist.AllreduceCoalescedOptions())
        dist.barrier()
        if rank != 0:
            with pytest.raises(CommError):
                work.wait()
        assert x.eq(1).all()
        dist.destroy_process_group(group)


def test_the_mean_of_integers_is_exact(on_three):
    @on_three
    def _(rank):
        avg = dist.ReduceOp.AVG
        for dtype in INTEGERS:
            inputs = samples(3, 30, dtype)
            for x in inputs:
                x[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
            totals = sum(x.astype(object) for x in inputs)
            expected = [int(np.sign(total)) * (abs(total) // 3) for total in totals]
            x = torch.from_numpy(inputs[rank])
            dist.all_reduce(y := x.clone(), avg)
            assert y.tolist() == expected
            dist.all_reduce(y := x[1].clone(), avg)
            assert y.item() == expected[1]
            dist.reduce(y := x.clone(), 1, avg)
            assert y.tolist() == (expected if rank == 1 else x.tolist())
            dist.reduce_scatter_tensor(y := x.new_empty(10, 2)[:, 0], x, avg)
            assert y.tolist() == expected[10 * rank : 10 * rank + 10]
            dist.reduce_scatter(y := x.new_empty(5 * rank + 5), list(x.split([5, 10, 15])), avg)
            assert y.tolist() == expected[(0, 5, 15)[rank] :][: len(y)]
        with pytest.raises(MismatchError):
            dist.all_reduce(torch.ones(1, dtype=torch.int8 if rank else torch.uint8), avg)


@pytest.mark.parametrize(("dtype", "value"), [("float16", 40000), ("int64", 2**62 + 1)])
def test_the_mean_of_sparse_tensors_does_not_overflow(on_three, dtype, value):
    @on_three
    def _(rank):
        x = torch.tensor([0, value, 3 * rank], dtype=getattr(torch, dtype)).to_sparse()
        dist.all_reduce(x, dist.ReduceOp.AVG)
        assert x.to_dense().tolist() == [0, value, 3]
