"""A call comes after the caller's stream, and before it, without making the host wait."""

import time
import weakref

import gpu_arrays as gpu
import numpy as np
import pytest
from harness import assert_same, wait_until

COUNT = 5000
BUSY = 0.3
PLUGINS_STREAMS, CALLERS_STREAMS = 1, 2


def exchange(comm, x):
    sending = comm.isend(x, 1 - comm.rank)
    out = comm.recv(gpu.empty(COUNT, "int32"), 1 - comm.rank)
    sending.wait(60)
    return out


# Each with what every element of its result is when all inputs are 7.
CALLS = {
    "allreduce": (lambda comm, x: comm.allreduce(x), 14),
    "in place": (lambda comm, x: comm.allreduce(x, out=x), 14),
    "request": (lambda comm, x: comm.iallreduce(x).wait(60), 14),
    "allgather": (lambda comm, x: comm.allgather(x), 7),
    "messages": (exchange, 7),
}


def with_a_late_input(comm, name):
    """Return whether the result is right if one rank's stream is slow to compute its input."""
    run, expected = CALLS[name]
    with gpu.new_stream():
        x, sevens = (gpu.array(np.full(COUNT, value, "int32")) for value in (0, 7))
        run(comm, gpu.array(np.zeros(COUNT, "int32"))).numpy()  # connect first
        gpu.delay(BUSY * comm.rank)
        x.assign(sevens)
        return bool((run(comm, x).numpy() == expected).all())


@pytest.mark.parametrize("shared", [False, True], ids=["nccl", "staged"])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_ordered_with_the_callers_stream(machine, name, shared):
    assert (
        machine.on_ranks(2, shared, "shm")(lambda comm: with_a_late_input(comm, name)) == [True] * 2
    )


@pytest.mark.parametrize("deaf", [PLUGINS_STREAMS, CALLERS_STREAMS])
def test_that_would_fail_without_either_event(double_machine, deaf):
    @double_machine.new_job(2).run
    def right(comm):
        gpu.knob("deaf_streams", deaf)
        return with_a_late_input(comm, "in place")

    assert not right[0]


@pytest.fixture
def on_two(machine):
    run = machine.on_ranks(2, False, "shm")
    run(lambda comm: comm.allreduce(gpu.array(1)).numpy())
    return run


def test_calls_return_while_the_device_is_busy(on_two):
    @on_two
    def _(comm):
        x = gpu.array(np.ones(COUNT))
        gpu.delay(2)
        for _ in range(5):
            comm.allreduce(x, out=x)
        request = comm.iallreduce(x, out=x)
        request.wait(60)
        comm.barrier()
        assert not request.done()
        assert_same(x.numpy(), np.full(COUNT, 64.0))
        wait_until(request.done)


def test_a_request_holds_up_only_the_stream_that_waits_for_it(on_two):
    @on_two
    def _(comm):
        x = gpu.array(np.ones(COUNT))
        gpu.delay(2 * comm.rank)
        request = comm.iallreduce(x)
        if comm.rank == 0:
            gpu.synchronize()
            assert not request.done()
        with gpu.new_stream():
            assert_same(request.wait(60).numpy(), np.full(COUNT, 2.0))


@pytest.mark.parametrize("name", ["allreduce", "iallreduce"])
def test_arrays_are_held_until_the_device_has_finished(on_two, name):
    @on_two
    def _(comm):
        x, out, other = (gpu.array(np.ones(COUNT)) for _ in range(3))
        held = [weakref.ref(x.memory), weakref.ref(out.memory)]
        gpu.delay(1)
        getattr(comm, name)(x, out=out)
        del x, out
        comm.allreduce(other)
        assert all(each() for each in held)
        wait_until(lambda: not comm.allreduce(any(each() for each in held), "max"))


def test_close_lets_the_device_finish(machine):
    @machine.new_job(2).run
    def _(comm):
        x = gpu.array(np.ones(COUNT))
        comm.allreduce(x, out=x).numpy()
        gpu.delay(BUSY * (1 + comm.rank))
        comm.allreduce(x, out=x)
        late = comm.iallgather(x)
        comm.barrier()
        comm.close()
        assert_same(late.wait().numpy(), np.full(2 * COUNT, 4.0))


def test_a_second_wait_on_another_stream_comes_after_the_result(on_two):
    @on_two
    def _(comm):
        request = comm.iallgather(gpu.array(np.ones(COUNT)))
        gpu.delay(BUSY)
        request.wait(60)
        with gpu.new_stream():
            assert_same(request.wait(60).numpy(), np.ones(2 * COUNT))


def test_a_call_cannot_be_captured_in_a_graph_nor_spoils_one(machine):
    @machine.new_job(1).run
    def _(comm):
        # The input is kept, since these arrays have no pool, and freeing one spoils a capture.
        y = gpu.array(np.ones(4))
        x = comm.allreduce(y)
        gpu.delay(BUSY)
        comm.allreduce(y, out=y)
        with gpu.new_stream():
            gpu.cuda("StreamBeginCapture", gpu.stream(), 0)
            time.sleep(2 * BUSY)
            with pytest.raises(ValueError, match="CUDA graph"):
                comm.allreduce(x, out=x)
            gpu.cuda("StreamEndCapture", gpu.stream(), gpu.byref(gpu.c_void_p()))
            assert_same(comm.allreduce(x).numpy(), np.ones(4))


def test_nothing_is_left_and_no_other_device_is_touched(double_machine):
    @double_machine.new_job(3).run
    def _(comm):
        x = gpu.array(np.ones((COUNT, 2), "int16")).view(np.transpose)
        comm.iallgather(x)  # nobody takes this result
        comm.alltoall(x), comm.allreduce(x), comm.iallreduce(x).wait(60)
        sending = comm.isend(x, (comm.rank + 1) % 3)
        comm.recv(gpu.empty((2, COUNT), "int16"), (comm.rank - 1) % 3)
        sending.wait(60)
        del sending
        assert gpu.knob("communicators") == 1
        comm.barrier()
        comm.close()
        wait_until(lambda: gpu.knob("pool_bytes") == 0)
        assert gpu.knob("communicators") == 0
        assert gpu.knob("contexts") == 1 << comm.rank


def test_ranks_on_one_device_never_call_nccl_and_say_so_once(double_machine):
    job = double_machine.new_job(3, shared=True)

    @job.run
    def _(comm):
        for _ in range(2):
            assert comm.allreduce(gpu.array(np.ones(COUNT))).numpy()[0] == 3
        assert gpu.knob("communicators") == gpu.knob("nccl_calls") == 0

    assert "".join(map(job.stderr, range(3))).count("ranks 0 and 1 share a GPU") == 1
