"""send and recv of CUDA arrays."""

import random
import time

import gpu_arrays as gpu
import numpy as np
import pytest
from gpu_arrays import assert_full, counted, full
from harness import assert_same, sample, wait_until

import commlib


@pytest.mark.parametrize("count", [0, 5, 2048, 2049, 400_000])
def test_around_a_ring(on_gpus, count):
    @on_gpus
    def _(comm):
        left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        for cut in (lambda a: a[:count], lambda a: a[::-2]):
            x = gpu.array(sample(2 * count, "float32", comm.rank)).view(cut)
            out = gpu.empty(2 * count, "float32").view(cut)
            sending = comm.isend(x, right, 3)
            assert comm.recv(out, left, 3) is out
            sending.wait(60)
            assert_same(out.numpy(), cut(sample(2 * count, "float32", left)))


@pytest.fixture(params=[False, True], ids=["nccl", "staged"])
def on_two(request, machine):
    return machine.on_ranks(2, request.param, "shm")


def test_a_receive_from_any_source(on_two):
    @on_two
    def _(comm):
        for count in (5, 5000):
            if comm.rank == 1:
                comm.send(gpu.array(sample(count, "int32", 1)), 0)
                continue
            request = comm.irecv(gpu.empty(count, "int32"), commlib.ANY)
            assert_same(request.wait(60).numpy(), sample(count, "int32", 1))
            assert request.src == 1


def test_tags_may_be_received_in_any_order(on_two):
    @on_two
    def _(comm):
        values = [sample(5000 + tag, "int32", tag) for tag in range(6)]
        if comm.rank == 0:
            for request in [comm.isend(gpu.array(v), 1, tag) for tag, v in enumerate(values)]:
                request.wait(60)
            return
        for tags in ([4], [5, 0, 3], [2, 1]):
            requests = {tag: comm.irecv(gpu.empty(5000 + tag, "int32"), 0, tag) for tag in tags}
            for tag, request in requests.items():
                assert_same(request.wait(60).numpy(), values[tag])


def test_a_message_that_waits_for_its_stream_is_not_overtaken(on_two):
    @on_two
    def _(comm):
        if comm.rank == 0:
            first = gpu.array(np.full(4, 1))
            gpu.delay(0.2)
            for request in [comm.isend(first, 1), comm.isend(np.full(4, 2), 1)]:
                request.wait(60)
        else:
            assert [comm.recv(np.empty(4, int), 0)[0] for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("count", [5, 300_000])
def test_between_the_cpu_and_a_device(on_two, count):
    @on_two
    def _(comm):
        values = sample(count, "int64")
        if comm.rank == 0:
            comm.send(values, 1)
            assert_same(comm.recv(np.empty_like(values), 1), values)
        else:
            comm.send(comm.recv(gpu.empty(count, "int64"), 0), 0)


def test_a_message_of_the_wrong_size_is_dropped(on_two):
    @on_two
    def _(comm):
        values = sample(9000, "float32")
        if comm.rank == 0:
            for _ in range(2):
                comm.send(gpu.array(values), 1)
        else:
            with pytest.raises(commlib.MismatchError, match=r"9000 .*float32\[8000\] on cuda"):
                comm.recv(gpu.empty(8000, "float32"), 0)
            assert_same(comm.recv(gpu.empty(9000, "float32"), 0).numpy(), values)


def swap_with_neighbours(comm, step, batched=False):
    """Each rank posts its sends first, so no one order of launches follows from the program."""
    peers = [(comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size] * 2
    x, outs = full(comm.rank + step), [full(-1) for _ in peers]
    comm.barrier()
    if batched:
        comm._start_batch()
    requests = [comm.isend(x, peer, tag) for tag, peer in enumerate(peers)]
    if batched:
        time.sleep(0.002)
    requests += [comm.irecv(outs[tag], peer, tag) for tag, peer in enumerate(peers[::-1])]
    if batched:
        comm._end_batch()
    for request in requests:
        request.wait(60)
    for out, peer in zip(outs, peers[::-1], strict=True):
        assert_full(out, peer + step)


@pytest.mark.parametrize("size", [2, 4])
def test_opposite_isends(machine, size):
    @machine.new_job(size).run
    def _(comm):
        for step in range(6):
            # From here on they use the whole group's NCCL communicator, and not that of a pair.
            if step == 3:
                assert_full(comm.allreduce(full(1)), size)
            swap_with_neighbours(comm, step, batched=step % 2)


@pytest.mark.parametrize("size", [2, 3])
def test_a_batch_is_one_group_once_its_ranks_are_connected(double_machine, size):
    @double_machine.new_job(size).run
    def _(comm):
        comm.allreduce(full(1))
        swap_with_neighbours(comm, 0)
        groups = []

        def has_often_been_one_group():
            grown = counted("nccl_launches")
            swap_with_neighbours(comm, len(groups), batched=True)
            groups.append(comm.allreduce(grown()[0], "max"))
            return groups.count(1) == 5

        # It is split if a neighbour is descheduled for longer than a launch waits.
        wait_until(has_often_been_one_group)
        assert gpu.knob("communicators") == 1


@pytest.mark.thorough
def test_on_more_than_eight_ranks_each_pair_has_its_own_nccl_communicator(double_machine):
    @double_machine.new_job(9).run
    def _(comm):
        comm.allreduce(full(1, 10))
        for step in range(3):
            swap_with_neighbours(comm, step, batched=step % 2)
        assert gpu.knob("communicators") == 3


def test_part_of_a_batch_goes_ahead_if_the_rest_depends_on_it(machine):
    @machine.on_ranks(2, False, "shm")
    def _(comm):
        for step in range(3):
            x, out = full(step), full(-1)
            if comm.rank:
                assert_full(comm.recv(out, 0), step)
                comm.send(full(step + 1), 0)
                continue
            comm._start_batch()
            requests = comm.isend(x, 1), comm.irecv(out, 1)
            comm._end_batch()
            requests[0].wait(60)
            assert_full(requests[1].wait(60), step + 1)


def test_a_batch_whose_peer_takes_its_messages_one_by_one(machine):
    @machine.on_ranks(2, False, "shm")
    def _(comm):
        for step in range(8):
            x, outs = full(step), [full(-1), full(-1)]
            comm.barrier()
            if comm.rank:
                results = [comm.recv(out, 0) for out in outs]
                comm.send(x, 0)
            else:
                comm._start_batch()
                requests = comm.isend(x, 1), comm.isend(x, 1), comm.irecv(outs[0], 1)
                comm._end_batch()
                results = [request.wait(60) for request in requests][2:]
            for result in results:
                assert_full(result, step)


def test_messages_among_the_collectives_of_two_groups(machine):
    @machine.new_job(3).run
    def _(comm):
        groups, common, own = [comm, comm.split(0)], random.Random(0), random.Random(comm.rank)
        for _ in range(5):
            calls = [(group.iallreduce, [full(comm.rank)], 3) for group in groups]
            for tag in range(4):
                (source, target), group = common.sample(range(3), 2), common.choice(groups)
                place = own.randrange(len(calls) + 1)
                if comm.rank == source:
                    calls.insert(place, (group.isend, [full(tag), target, tag], None))
                elif comm.rank == target:
                    calls.insert(place, (group.irecv, [full(-1), source, tag], tag))
            requests = [(start(*arguments), value) for start, arguments, value in calls]
            for request, value in requests:
                if (result := request.wait(60)) is not None:
                    assert_full(result, value)


def test_a_message_passes_a_collective_that_its_receiver_makes_later(machine):
    @machine.on_ranks(2, False, "shm")
    def _(comm):
        x = full(1)
        if comm.rank:
            assert_full(comm.recv(full(-1), 0), 7)
        request = comm.iallreduce(x)
        if not comm.rank:
            comm.send(full(7), 1)
        assert_full(request.wait(60), 2)
