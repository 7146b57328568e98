"""`split`, `empty`, and the life of a communicator."""

import gc
import mmap
import os
from pathlib import Path

import numpy as np
import pytest
from harness import (
    DTYPES,
    assert_same,
    assert_works,
    call,
    host_of,
    ops_for,
    reduced,
    samples,
    wait_until,
)

import commlib
from commlib import CommError, MismatchError


@pytest.mark.parametrize(
    ("colors", "keys"),
    [
        ([0, 0, 0, 0, 0], [0, 0, 0, 0, 0]),
        ([0, 1, 0, 1, 0], [0, 0, 0, 0, 0]),
        ([7, 7, 2**40, 2**40, 7], [3, -1, 0, 0, -(2**40)]),
        ([0, 1, 2, 3, 4], [0, 0, 0, 0, 0]),
        ([None, 1, None, 1, 1], [0, 2, 0, 1, 1]),
        ([None] * 5, [0] * 5),
    ],
)
def test_split_orders_each_color_by_key_and_then_rank(on_ranks, transport, colors, keys):
    @on_ranks(5)
    def _(comm):
        color = colors[comm.rank]
        group = comm.split(color, keys[comm.rank])
        if color is None:
            assert group is None
        else:
            members = sorted((r for r in range(5) if colors[r] == color), key=keys.__getitem__)
            local = [r for r in members if host_of(r, transport) == host_of(comm.rank, transport)]
            assert (group.rank, group.size) == (members.index(comm.rank), len(members))
            assert (group.local_rank, group.local_size) == (local.index(comm.rank), len(local))
            assert group.allgather(np.array(comm.rank)).tolist() == members
            inputs = samples(5, 100_000, "int32")
            assert_same(group.allreduce(inputs[comm.rank]), reduced([inputs[r] for r in members]))
            group.close()
        assert_works(comm)


def test_subgroups_split_again_and_outlive_their_parents(new_job, transport):
    @new_job(5, transport).run
    def members(comm):
        half = comm.split(comm.rank > 0, key=-comm.rank)
        quarter = half.split(half.rank % 2)
        rank = comm.rank
        comm.close()
        half.close()
        assert_works(quarter)
        return quarter.allgather_object(rank)

    assert members == [[0], [3, 1], [4, 2], [3, 1], [4, 2]]


def test_groups_of_the_same_ranks_keep_their_calls_apart(on_ranks):
    @on_ranks(2)
    def _(comm):
        with comm.split(0) as first, comm.split(0) as second:
            order = [(first, 1), (second, 10)][:: 1 if comm.rank else -1]
            requests = {value: group.iallreduce(value) for group, value in order}
            assert {value: request.wait() for value, request in requests.items()} == {1: 2, 10: 20}
            for group, value in order:
                group.send(value, 1 - comm.rank)
            for group, value in order:
                assert group.recv(np.empty((), np.int64), 1 - comm.rank) == value
            comm.barrier()


@pytest.mark.parametrize(
    ("name", "good", "bad", "error"),
    [
        ("split", [0], ["red"], TypeError),
        ("split", [0], [0, 1.5], TypeError),
        ("split", [0], [2**64], ValueError),
        ("broadcast_object", [None], [None, 3], ValueError),
    ],
)
def test_a_bad_argument_on_one_rank(on_ranks, name, good, bad, error):
    @on_ranks(3)
    def _(comm):
        with pytest.raises(error if comm.rank == 1 else MismatchError):
            getattr(comm, name)(*(bad if comm.rank == 1 else good))
        assert_works(comm)


@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [
        (-4, "float32", ValueError),
        ((2**40, 2**40), "float32", ValueError),
        (4, object, TypeError),
        (4, "no such type", TypeError),
        (4.5, "float32", TypeError),
    ],
)
def test_a_bad_argument_of_empty_concerns_no_other_rank(on_ranks, shape, dtype, error):
    @on_ranks(3)
    def _(comm):
        if comm.rank == 1:
            with pytest.raises(error):
                comm.empty(shape, dtype)
        assert_works(comm)


def test_each_rank_calls_empty_as_it_likes(on_ranks):
    @on_ranks(3)
    def _(comm):
        for count in range(1, 100_000 * comm.rank, 30_011):
            x = comm.empty(count, "int32")
            assert x.ctypes.data % mmap.PAGESIZE == 0
            assert_same(x, np.zeros(count, "int32"))
            x[:] = 7  # which the next one must not show
        assert_works(comm)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_empty_gives_each_rank_an_array_of_its_own(on_ranks, size):
    @on_ranks(size)
    def _(comm):
        for dtype, shape in zip(DTYPES, [(), (0, 3), (5,), (33, 70), (200_003,)] * 3, strict=True):
            x, inputs = comm.empty(shape, dtype), samples(size, shape, dtype)
            assert x.flags.c_contiguous
            for i, op in enumerate(ops_for(dtype)):
                x[...] = inputs[comm.rank]
                comm.barrier()
                assert_same(x, inputs[comm.rank])
                assert call(comm, "allreduce", i % 2 == 0, x, op, out=x) is x
                assert_same(x, reduced(inputs, op))


# How a rank picks its input and its `out` from two shared arrays.
VIEWS = {
    "new result": lambda a, b, rank: (a, None),
    "another shared array": lambda a, b, rank: (a, b),
    "a slice": lambda a, b, rank: (a[1001:-7],) * 2,
    "slices that differ by rank": lambda a, b, rank: (a[rank : rank - 9],) * 2,
    "arrays that differ by rank": lambda a, b, rank: (a if rank % 2 else b,) * 2,
    "a strided view": lambda a, b, rank: (a[::2],) * 2,
    "a reversed view on one rank": lambda a, b, rank: (a if rank else a[::-1],) * 2,
    "overlapping slices": lambda a, b, rank: (a[:-5], a[5:]),
    "ordinary memory on one rank": lambda a, b, rank: (a if rank else a.copy(),) * 2,
    "an ordinary input": lambda a, b, rank: (a.copy(), b),
    "in place on one rank": lambda a, b, rank: (a, b if rank else a),
}


@pytest.mark.parametrize("views", VIEWS)
@pytest.mark.parametrize("size", [2, 3])
def test_any_view_of_shared_memory_can_be_reduced(on_ranks, size, views):
    @on_ranks(size)
    def _(comm):
        a, b = comm.empty(400_000, np.int32), comm.empty(400_000, np.int32)
        x, out = VIEWS[views](a, b, comm.rank)
        for seed in range(3):
            inputs = samples(size, x.shape, "int32", seed)
            x[...] = inputs[comm.rank]
            assert_same(comm.allreduce(x, out=out), reduced(inputs))
            if out is None or not np.may_share_memory(x, out):
                assert_same(x, inputs[comm.rank])


def test_shared_memory_is_the_callers_again_when_a_call_returns(on_ranks):
    @on_ranks(3)
    def _(comm):
        x = comm.empty(100_000, np.int32)
        for step in range(200):
            x[:] = step + comm.rank
            total = comm.allreduce(x, out=x if step % 2 else None)
            assert total.min() == total.max() == 3 * step + 3


def test_shared_memory_works_in_other_calls_and_other_groups(on_ranks):
    @on_ranks(3)
    def _(comm):
        inputs = samples(3, 300_000, "int32")
        x = comm.empty(300_000, np.int32)
        x[:] = inputs[comm.rank]
        assert_same(comm.allgather(x), np.concatenate(inputs))
        assert_same(comm.reduce_scatter(x), np.split(reduced(inputs), 3)[comm.rank])
        with comm.split(0, key=-comm.rank) as group:
            assert_same(group.broadcast(x), inputs[2])
            x[:] = inputs[comm.rank]
            assert_same(group.allreduce(x, out=x), reduced(inputs))


def test_shared_memory_outlives_its_communicator(new_job, transport):
    @new_job(2, transport).run
    def _(comm):
        view = comm.empty(100_000, np.float32)[10:]
        view[:] = 1
        comm.allreduce(view, out=view)
        comm.close()
        gc.collect()
        assert_same(view, np.full(99_990, 2, np.float32))


def resources():
    """Count this process's descriptors, threads and shared mappings."""
    gc.collect()
    mappings = Path("/proc/self/maps").read_text().count("memfd:")
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), mappings


def test_init_works_again_and_nothing_is_left_behind(new_job, transport):
    def cycles(rank):
        before = resources()
        for _ in range(5):
            with commlib.init() as comm, comm.split(rank % 2) as group:
                assert comm.rank == rank
                comm.iallreduce(comm.empty(100_000, np.int8)).wait()
                assert_works(group)
                assert_works(comm)
        del comm, group
        wait_until(lambda: resources() == before)

    new_job(3, transport).run(cycles, connect=False)


def test_dropped_arrays_and_groups_give_their_memory_back(new_job, transport):
    @new_job(3, transport).run
    def counts(comm):
        counts = []
        for _ in range(2):
            for _ in range(20):
                x = comm.empty(100_000, np.int8)
                comm.allreduce(x, out=x)
                with comm.split(0) as group:
                    assert_works(group)
            comm.barrier()
            counts.append(resources())
        return counts

    for early, late in counts:
        assert sum(late) < sum(early) + 10


def test_a_closed_communicator_refuses_calls(new_job, transport):
    @new_job(2, transport).run
    def _(comm):
        finished = comm.iallreduce(1)
        finished.wait()
        comm.close()
        comm.close()
        for attempt in (
            comm.barrier,
            lambda: comm.allreduce(np.ones(3)),
            lambda: comm.iallreduce(np.ones(3)).wait(),
            lambda: comm.send(1, 0),
            lambda: comm.split(0),
            lambda: comm.allgather_object(1),
        ):
            with pytest.raises(CommError, match="closed"):
                attempt()
        assert finished.wait() == 2


def test_a_process_outside_any_job_is_a_group_of_one(new_job):
    def alone(_):
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
        with commlib.init() as comm:
            assert_works(comm)
            return comm.rank, comm.size

    assert new_job(2).run(alone, connect=False) == [(0, 1), (0, 1)]


def test_shared_memory_alone_cannot_join_two_hosts(new_job):
    def refused(_):
        with pytest.raises(ValueError, match=r"shm.*one host"):
            commlib.init(transport="shm")

    new_job(2, "mixed").run(refused, connect=False)


def test_ranks_must_agree_on_the_transport(new_job):
    def refused(rank):
        with pytest.raises(MismatchError, match="transport"):
            commlib.init(transport="tcp" if rank else "shm")
        with commlib.init() as comm:
            assert_works(comm)

    new_job(2).run(refused, connect=False)
