"""Blocking calls on plain CPU tensors skip the general path, and give the same results."""

import contextlib
import inspect
import os
import sys

import pytest

import commlib
from commlib.errors import MismatchError

torch = pytest.importorskip("torch")
dist = torch.distributed

from commlib.torch_distributed.group import ProcessGroup  # noqa: E402
from commlib.torch_distributed.sequences import Sequences  # noqa: E402

SIZE = 3


@contextlib.contextmanager
def python_files():
    """Collect the names of commlib's files in which the block runs a function."""
    names = set()

    def note(frame, event, _):
        if event == "call" and f"{os.sep}commlib{os.sep}" in frame.f_code.co_filename:
            names.add(os.path.basename(frame.f_code.co_filename))

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


def rows(rank, count, dtype):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 20, (SIZE, count), generator=generator).to(dtype)


def check_each_call(rank, count, dtype, call, group=None):
    every = torch.stack([rows(r, count, dtype) for r in range(SIZE)])
    mine, total = every[rank], every.sum(0).to(dtype)

    def check(function, out, expected, *arguments):
        call(function, out, *arguments, group=group)
        assert torch.equal(torch.stack(out) if isinstance(out, list) else out, expected), function

    check(dist.all_reduce, mine.clone(), total)
    check(dist.broadcast, mine.clone(), every[1], 1)
    check(dist.all_gather, [mine.new_empty(count) for _ in every], every[:, 0], mine[0])
    check(dist.all_gather_into_tensor, torch.empty_like(mine), every[:, 0], mine[:1])
    check(dist.reduce_scatter, mine.new_empty(count), total[rank], [row.clone() for row in mine])
    check(dist.reduce_scatter_tensor, mine.new_empty(1, count), total[rank][None], mine)
    check(dist.all_to_all_single, torch.empty_like(mine), every[:, rank], mine)
    # One of the list's own tensors on the other side of the call.
    parts = [row.clone() for row in mine]
    check(dist.reduce_scatter, parts[rank], total[rank], parts)
    check(dist.all_gather, parts, total, parts[rank])


def blocking(function, *args, **kwargs):
    with python_files() as names:
        function(*args, **kwargs)
    assert "short_path.py" in names
    assert not names & {"steps.py", "calls.py", "tensors.py"}, function


def waiting(function, *args, **kwargs):
    function(*args, async_op=True, **kwargs).wait()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_ranks_may_differ_in_the_path(on_three, transport):
    @on_three
    def _(rank):
        comm = commlib.init(transport=transport)  # A sub-group would take the default group's.
        group = ProcessGroup(Sequences(comm, None), ["cpu"], dist.HashStore())
        global_ranks = dist.distributed_c10d._world.pg_group_ranks
        global_ranks[group] = global_ranks[dist.group.WORLD]
        for count in (1, 1021, 300_007):
            for dtype in (torch.bfloat16, torch.int64):
                check_each_call(rank, count, dtype, blocking, group)
                check_each_call(rank, count, dtype, waiting if rank == 1 else blocking, group)
        del global_ranks[group]
        group.shutdown()


def test_a_list_may_name_one_tensor_twice(on_three):
    @on_three
    def _(rank):
        shared, own = torch.zeros(100_000), torch.zeros(100_000)
        dist.all_gather([own, shared, shared], torch.full((100_000,), rank + 1.0))
        assert (own.unique().tolist(), shared.unique().tolist()) == ([1], [3])
        dist.reduce_scatter(own, [shared] * SIZE)
        assert own.unique().tolist() == [9]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="PyTorch 2.7 makes every call asynchronous")
def test_it_comes_after_earlier_asynchronous_calls(on_three):
    @on_three
    def _(rank):
        parts = [torch.zeros(1) for _ in range(SIZE)]
        dist.all_gather(parts, torch.tensor([rank + 1.0]), async_op=True)
        dist.all_reduce(parts[2])
        assert torch.cat(parts).tolist() == [1, 2, 9]


def test_a_mismatch_leaves_the_group_usable(on_three):
    @on_three
    def _(rank):
        count = 2 + (rank == 1)
        with pytest.raises(MismatchError):
            dist.all_gather([torch.zeros(count) for _ in range(SIZE)], torch.ones(count))
        check_each_call(rank, 2, torch.float32, blocking)


def test_a_write_is_hidden_from_autograd_as_on_gloo(on_three):
    @on_three
    def _(rank):
        weight = torch.nn.Parameter(torch.ones(2))
        loss = weight.square().sum()
        blocking(dist.all_reduce, weight)
        loss.backward()
        assert weight.grad.tolist() == [6, 6]


def test_both_paths_advance_the_groups_sequence_number(on_three):
    @on_three
    def _(rank):
        before = dist.group.WORLD._get_sequence_number_for_group()
        blocking(dist.all_reduce, torch.ones(1))
        waiting(dist.all_reduce, torch.ones(1))
        dist.all_reduce(torch.ones(2, 2).T)
        assert dist.group.WORLD._get_sequence_number_for_group() == before + 3


def test_none_of_its_callers_takes_a_timeout():
    names = "all_reduce broadcast all_gather all_gather_into_tensor reduce_scatter"
    for name in [*names.split(), "reduce_scatter_tensor", "all_to_all_single"]:
        assert "timeout" not in inspect.signature(getattr(dist, name)).parameters
