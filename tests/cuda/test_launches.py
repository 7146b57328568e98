"""In which order, on which thread and in what form calls reach NCCL."""

import os
import threading
import time

import gpu_arrays as gpu
import numpy as np
import pytest
from gpu_arrays import assert_full, counted, full
from harness import BFLOAT16, assert_same, reduced, samples

import commlib


def test_a_later_call_on_another_communicator_waits_for_an_earlier_launch(double_machine):
    @double_machine.new_job(3).run
    def _(comm):
        first, second = comm.split(comm.rank == 2), comm.split(comm.rank == 1)
        for group in (first, second):
            group.allreduce(full(1)).numpy()
        launches = counted("nccl_launches")
        if comm.rank == 0:
            requests = [first.iallreduce(full(1, 100)), second.iallreduce(full(1, 200))]
            time.sleep(1.5)
            assert launches() == [0]
        elif comm.rank == 2:
            requests = [second.iallreduce(full(1, 200))]
        comm.barrier()
        if comm.rank == 1:
            requests = [first.iallreduce(full(1, 100))]
        for request in requests:
            assert_full(request.wait(60), 2)
        assert gpu.knob("last_count") == (100 if comm.rank == 1 else 200)


@pytest.mark.parametrize("transport", ["shm", "mixed"])
def test_two_groups_at_once(machine, transport):
    """Rows and columns of a grid, as hybrid sharding uses them."""

    @machine.new_job(4, False, transport).run
    def _(comm):
        groups = [comm.split(comm.rank // 2), comm.split(comm.rank % 2), comm] * 8
        inputs = [full(comm.rank + step) for step in range(len(groups))]
        requests = [group.iallreduce(x) for group, x in zip(groups, inputs, strict=True)]
        for step, (group, request) in enumerate(zip(groups, requests, strict=True)):
            assert_full(request.wait(60), sum(group.members) + step * group.size)


def test_threads_with_a_group_each_need_no_common_order(machine):
    """The training engine runs each process set on a thread of its own."""

    @machine.new_job(3).run
    def _(comm):
        groups = [comm.split(0) for _ in range(3)]
        inputs = [full(1) for _ in groups]

        def work(group, x):
            for _ in range(8):
                group.allreduce(x, out=x)

        with gpu.new_stream():
            threads = [
                threading.Thread(target=work, args=each, daemon=True)
                for each in zip(groups, inputs, strict=True)
            ]
            for thread in np.roll(threads, comm.rank):
                thread.start()
            for thread in threads:
                thread.join(60)
                assert not thread.is_alive()
            for x in inputs:
                assert_full(x, 3**8)


@pytest.mark.parametrize("blocking", [False, True], ids=["requests", "blocking"])
def test_ranks_that_submit_in_opposite_orders_are_told_and_go_on(machine, blocking):
    job = machine.new_job(2)

    def run(comm):
        first, second = [comm, comm.split(0)][:: 1 - 2 * comm.rank]
        x, y = full(1), full(1)
        request = first.iallreduce(x)
        assert_full(second.allreduce(y) if blocking else second.iallreduce(y).wait(40), 2)
        assert_full(request.wait(40), 2)

    job.run(run, stall_warning=1)
    assert "in different orders" in job.stderr(0) + job.stderr(1)


def test_a_call_that_waits_for_an_earlier_launch_holds_up_nothing_on_other_ranks(machine):
    @machine.new_job(3).run
    def _(comm):
        first, second = comm.split(comm.rank == 1), comm.split(comm.rank == 2)
        x, y = full(1), full(1)
        if comm.rank == 0:
            requests = [first.iallreduce(x), second.iallreduce(y)]
        elif comm.rank == 1:
            requests = [second.iallreduce(y)]
            time.sleep(0.5)
            comm.send(x, 2)
        else:
            comm.recv(x, 1)
            requests = [first.iallreduce(x)]
        for request in requests:
            assert_full(request.wait(40), 2)


def test_no_call_waits_for_one_that_was_made_before_a_shrink(machine):
    @machine.new_job(2).run
    def _(comm):
        other = comm.split(0)
        unanswered = other.iallreduce(full(1)) if comm.rank else None
        with comm.shrink() as survivors:
            assert_full(survivors.iallreduce(full(1)).wait(40), 2)
            assert unanswered is None or not unanswered.done()
            survivors.barrier()  # before rank 0 closes `other`, which would end that request


def test_a_call_that_fails_does_not_block_later_launches(machine):
    @machine.new_job(2).run
    def _(comm):
        other = comm.split(0)
        mismatched = other.iallreduce(full(1, 3 + comm.rank))
        assert_full(comm.allreduce(full(1)), 2)
        with pytest.raises(commlib.MismatchError):
            mismatched.wait(60)


def test_a_caller_launches_nothing_if_launches_block(double_machine):
    @double_machine.new_job(1).run
    def _(comm):
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        x = full(0, 10)
        for _ in range(20):
            comm.allreduce(x, out=x)
        assert gpu.knob("launches_off_main") == 20


def test_a_repeated_call_is_launched_by_its_caller_in_few_cuda_calls(double_machine):
    @double_machine.new_job(1).run
    def _(comm):
        x = full(0, 10)
        counts = []
        for _ in range(50):
            grown = counted("launches_off_main", "nccl_threads", "events", "cuda_calls")
            comm.allreduce(x, out=x)
            counts.append(grown())
            comm._await_device()
        # The median, since the background thread takes over from a caller that is descheduled.
        *threads_and_events, calls = np.median(counts, axis=0)
        assert threads_and_events == [0, 0, 0]
        assert calls <= 11


@pytest.mark.parametrize(("release", "blocking"), [(22602, None), (22803, "0")])
def test_releases_and_modes_of_nccl(double_machine, release, blocking):
    @double_machine.new_job(2).run
    def _(comm):
        gpu.knob("nccl", release)
        if blocking:
            os.environ["NCCL_COMM_BLOCKING"] = blocking
        for _ in range(3):
            assert_full(comm.allreduce(full(comm.rank), "mean"), 0.5)
        assert bool(gpu.knob("nccl_threads")) == bool(blocking)


@pytest.mark.parametrize("size", [2, 3])
def test_sums_and_means_are_one_reduction_of_nccl_with_no_scratch(double_machine, size):
    @double_machine.new_job(size).run
    def _(comm):
        gpu.knob("memory_limit", 0)
        for dtype in ("float16", BFLOAT16, "float32", "float64", "complex64"):
            inputs = samples(size, 60, dtype)
            for op in ("sum", "mean"):
                x, expected = gpu.array(inputs[comm.rank]), reduced(inputs, op)
                grown = counted("nccl_calls", "scaled_sums")
                assert_same(comm.reduce_scatter(x, op).numpy(), np.split(expected, size)[comm.rank])
                assert_same(comm.allreduce(x, op, out=x).numpy(), expected)
                assert grown() == [2, 2 * (op == "mean" and dtype == "float16")]


@pytest.mark.parametrize("rows", [6, 7])
def test_nccls_forms_in_place_need_no_scratch(double_machine, rows):
    @double_machine.new_job(3).run
    def _(comm):
        gpu.knob("memory_limit", 0)
        inputs = samples(3, (rows, 50), "float32")
        parts = [np.array_split(inputs[r], 3)[r] for r in range(3)]

        def with_my_part():
            whole = gpu.array(inputs[comm.rank])
            return whole, whole.view(lambda a: np.array_split(a, 3)[comm.rank])

        whole, mine = with_my_part()
        assert_same(comm.allgather(mine, out=whole).numpy(), np.concatenate(parts))
        whole, mine = with_my_part()
        comm.reduce_scatter(whole, "mean", out=mine)
        assert_same(mine.numpy(), np.array_split(reduced(inputs, "mean"), 3)[comm.rank])
        whole, mine = with_my_part()
        assert_same(comm.scatter(whole, out=mine).numpy(), np.array_split(inputs[0], 3)[comm.rank])


def test_close_leaves_no_thread_in_nccl_while_a_peer_goes_on(double_machine):
    job = double_machine.new_job(2)
    job.run(lambda comm: assert_full(comm.allreduce(full(1)), 2))

    def close(comm):
        comm.close()
        return gpu.knob("threads_in_nccl"), gpu.knob("communicators")

    job.start(close, [0])
    assert job.results([0]) == [(0, 0)]


def test_ranks_on_one_device_use_nccl_if_it_takes_them_for_two_hosts(double_machine):
    @double_machine.new_job(2, shared=True).run
    def _(comm):
        os.environ["NCCL_HOSTID"] = f"host{comm.rank}"
        assert_full(comm.allreduce(full(1)), 2)
        assert gpu.knob("nccl_launches") == 1
