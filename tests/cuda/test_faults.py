"""Bad arguments, bad installations and lost ranks, with CUDA arrays."""

import contextlib
import os
import signal
import threading
import time
import weakref

import gpu_arrays as gpu
import numpy as np
import pytest
from harness import COMPLEX, FLOATS, SHORT_TIMEOUT, assert_same, assert_works, wait_until
from spawning import load_adjusted_time

import commlib

COUNT = 5000


def ones():
    return gpu.array(np.ones(COUNT))


def assert_device_works(comm):
    assert_same(comm.allreduce(ones()).numpy(), np.full(COUNT, float(comm.size)))


@pytest.mark.parametrize("shared", [False, True], ids=["nccl", "staged"])
def test_ranks_that_disagree_never_reach_the_device(machine, shared):
    @machine.on_ranks(2, shared, "shm")
    def _(comm):
        x = gpu.array(np.ones(3 + comm.rank))
        with pytest.raises(commlib.MismatchError, match=r"rank 1 .* float64\[4\] on cuda"):
            comm.allreduce(x, out=x)
        assert_same(x.numpy(), np.ones(3 + comm.rank))
        with pytest.raises(commlib.MismatchError, match=r"\[5000\]\n.*\[5000\] on cuda"):
            comm.allreduce(ones() if comm.rank else np.ones(COUNT))
        with pytest.raises(TypeError if comm.rank else commlib.MismatchError, match="must be"):
            comm.allreduce(ones(), out=np.ones(COUNT) if comm.rank else ones())
        with pytest.raises(TypeError if comm.rank else commlib.MismatchError, match="on cuda"):
            comm.scatter(ones(), out=np.ones(COUNT // 2) if comm.rank else None)
        assert_device_works(comm)


def test_a_communicator_keeps_to_one_device(double_machine):
    @double_machine.new_job(2).run
    def _(comm):
        first = comm.allreduce(ones())
        gpu.use_device(comm.rank + 2)
        with pytest.raises(ValueError, match=f"cuda:{comm.rank + 2}.*has used cuda:{comm.rank}"):
            comm.allreduce(ones())
        with pytest.raises(ValueError, match=f"but out is on cuda:{comm.rank}"):
            comm.allreduce(ones(), out=first)
        with comm.split(0) as second:
            assert_device_works(second)


INSTALLATIONS = [
    ({"driver": 0}, "no NVIDIA driver was found: install one"),
    ({"startup_error": 34}, "the toolkit's stub.*LD_LIBRARY_PATH"),
    ({"driver": 11080}, r"supports CUDA 11\.8, but the plugin was built for 12\.9: update"),
    ({"devices": 0}, "no CUDA device is visible: CUDA_VISIBLE_DEVICES is '9'"),
    ({"startup_error": 803}, "driver does not start"),
    ({"nccl": 21403}, r"NCCL 2\.14\.3 is loaded from .*libdouble\.so, but 2\.18"),
    ({"nccl": 2708}, r"NCCL 2\.7\.8 is loaded"),
]


def test_a_bad_installation_names_its_cause_and_leaves_the_cpu_alone(double_machine):
    @double_machine.new_job(2).run
    def _(comm):
        x = ones()
        os.environ["CUDA_VISIBLE_DEVICES"] = "9"
        for knobs, cause in INSTALLATIONS:
            before = {name: gpu.knob(name) for name in knobs}
            for name, value in knobs.items():
                gpu.knob(name, value)
            # Rank 0 is there to show that the others hear of it.
            with pytest.raises(TypeError if comm.rank else commlib.MismatchError, match=cause):
                comm.allreduce(x if comm.rank else np.ones(COUNT))
            assert_works(comm)
            for name, value in before.items():
                gpu.knob(name, value)
        assert_device_works(comm)


@pytest.mark.parametrize(
    ("knob", "value", "error", "cause"),
    [
        ("nccl_error", 1, commlib.CommError, "NCCL could not reach the other ranks"),
        ("kernel_error", 209, commlib.CommError, "not built for this GPU"),
        ("memory_limit", 0, MemoryError, "out of memory"),
    ],
)
def test_a_failure_on_one_device_ends_the_call_on_all(double_machine, knob, value, error, cause):
    @double_machine.new_job(2).run
    def _(comm):
        assert_device_works(comm)
        x = ones().view(lambda a: a[::2])
        comm.barrier()
        if comm.rank == 1:
            gpu.knob(knob, value)
            with pytest.raises(error, match=cause):
                comm.allreduce(x)
            return
        with pytest.raises(commlib.CommError, match=r"rank 1 (failed|ran out)"):  # noqa: PT012
            comm.allreduce(x).numpy()
            comm.barrier()


def stuck_job(machine, size, start, **settings):
    """Have all ranks launch `start`, which cannot finish because the last one's stream is busy."""
    job = machine.new_job(size)

    def launch(comm):
        x = ones()
        start(comm, x)
        gpu.synchronize()
        gpu.delay(100 * (comm.rank == size - 1))
        start(comm, x)
        comm.barrier()

    job.run(launch, **settings)
    return job


def allreduce(comm, x):
    comm.allreduce(x, out=x)


def send_from_the_last(comm, x):
    if comm.rank == 0:
        comm.recv(x, comm.size - 1)
    elif comm.rank == comm.size - 1:
        comm.send(x, 0)


@pytest.mark.parametrize("start", [allreduce, send_from_the_last])
@pytest.mark.parametrize("size", [2, 3])
def test_a_lost_rank_frees_the_others_streams(machine, size, start):
    job = stuck_job(machine, size, start)

    def survive(comm):
        gpu.synchronize()  # no call of commlib is under way here
        with pytest.raises(commlib.PeerLostError) as caught:
            comm.barrier()
        comm.close()
        return list(caught.value.ranks)

    survivors = range(size - 1)
    job.start(survive, survivors)
    os.kill(job.pid(size - 1), signal.SIGKILL)
    assert job.results(survivors, seconds=50) == [[size - 1]] * len(survivors)
    assert f"aborted, and their results are invalid: rank {size - 1} died" in job.stderr(0)


@pytest.mark.parametrize("when", ["idle", "stuck"])
def test_the_survivors_get_a_new_nccl_communicator(machine, when):
    if when == "stuck":
        job = stuck_job(machine, 3, allreduce)
    else:
        job = machine.new_job(3)
        job.run(assert_device_works)

    def survive(comm):
        with pytest.raises(commlib.PeerLostError):
            comm.barrier()
        with comm.shrink() as survivors:
            assert_device_works(survivors)
            return survivors.members

    os.kill(job.pid(2), signal.SIGKILL)
    job.start(survive, [0, 1])
    assert job.results([0, 1]) == [(0, 1)] * 2


def test_close_raises_an_abort_that_no_call_has(machine):
    job = stuck_job(machine, 2, allreduce)

    def finish(comm):
        gpu.synchronize()
        with pytest.raises(commlib.PeerLostError, match="results are invalid: rank 1 died"):
            comm.close()
        comm.close()

    job.start(finish, [0])
    os.kill(job.pid(1), signal.SIGKILL)
    job.results([0], seconds=50)


def test_an_aborted_call_keeps_its_arrays_while_the_device_may_touch_them(machine):
    job = machine.new_job(2)

    def abort(comm):
        assert_device_works(comm)
        x = ones().view(lambda a: a[::2])
        held = weakref.ref(x.memory)
        gpu.delay(3)
        request = comm.iallreduce(x, out=x)
        request.wait(60)
        comm.barrier()
        if comm.rank == 1:
            os._exit(1)
        with pytest.raises(commlib.PeerLostError):
            comm.barrier()
        assert not request.done()
        del x, request
        with pytest.raises(commlib.PeerLostError):
            comm.barrier()
        assert held()
        gpu.synchronize()
        comm.close()
        assert not held()

    job.start(abort)
    job.results([0], seconds=50)


def test_a_sender_that_closes_too_early_frees_the_receivers_stream(machine):
    def run(comm):
        x = ones()
        send_from_the_last(comm, x)
        gpu.synchronize()
        comm.barrier()
        if comm.rank == 1:
            comm.isend(x, 0)
            time.sleep(0.1)
            return comm.close()
        time.sleep(0.3)
        with pytest.raises(commlib.PeerLostError, match="rank 1"):  # noqa: PT012
            comm.recv(x, 1).numpy()
            comm.barrier()

    job = machine.new_job(2)
    job.start(run)
    job.results(seconds=50)


def test_a_stuck_device_times_out(request, machine):
    # The timeout also limits the first call, in which the real NCCL takes seconds to start.
    timeout = 20 if request.node.get_closest_marker("gpu") else SHORT_TIMEOUT
    job = stuck_job(machine, 2, allreduce, timeout=timeout)

    def wait(comm):
        gpu.synchronize()
        with pytest.raises(commlib.CommTimeoutError, match="waiting for the GPU"):
            comm.barrier()

    job.start(wait, [0], timeout=timeout)
    job.results([0], seconds=50)
    assert "still waiting for the GPU in collective #2 (allreduce" in job.stderr(0)


def test_ctrl_c_ends_a_close_that_waits_for_the_device(machine):
    job = stuck_job(machine, 2, allreduce)

    def close(comm):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            comm.close()
        gpu.synchronize()

    job.start(close, [0])
    job.results([0], seconds=50)


@pytest.mark.parametrize(
    "stage", [pytest.param("start-up", marks=pytest.mark.thorough), "algorithm", "peer"]
)
def test_a_rank_that_dies_while_nccl_connects(double_machine, stage):
    job = double_machine.new_job(2)

    def connect(comm):
        if stage != "start-up":
            comm.allreduce(gpu.array(1.0)).numpy()
        x = gpu.full(1)
        if comm.rank == 1:
            gpu.knob("nccl_stalls", 1)
            request = comm.isend(x, 0) if stage == "peer" else comm.iallreduce(x)
            time.sleep(0.5)
            os._exit(request.done())
        with pytest.raises(commlib.PeerLostError, match="rank 1"):
            comm.recv(x, 1) if stage == "peer" else comm.allreduce(x)
        comm.close()
        wait_until(lambda: gpu.knob("communicators") == gpu.knob("threads_in_nccl") == 0)

    job.start(connect)
    job.results([0])


def test_nccl_is_not_freed_while_it_starts_up(double_machine):
    @double_machine.new_job(1).run
    def _(comm):
        gpu.knob("nccl_start_up_ms", 3000)
        request = comm.iallreduce(ones())
        wait_until(lambda: gpu.knob("communicators"))
        comm.close()
        with pytest.raises(commlib.CommError, match="closed"):
            request.wait(60)
        wait_until(lambda: gpu.knob("communicators") == 0)


def test_a_rank_that_closes_during_a_launch_does_not_pass_its_peer_a_wrong_result(double_machine):
    @double_machine.new_job(2).run
    def _(comm):
        comm.allreduce(gpu.array(1.0)).numpy()
        x = gpu.full(1)
        comm.barrier()
        if comm.rank == 0:
            gpu.delay(2)
            gpu.knob("nccl_stalls", 1)
            threading.Timer(0.35, gpu.knob, ("nccl_stalls", 0)).start()
            comm.iallreduce(x, out=x)
            time.sleep(0.3)
            with contextlib.suppress(commlib.CommError):
                comm.close()
            return
        with contextlib.suppress(commlib.PeerLostError):
            result = comm.allreduce(x, out=x).numpy()
            assert np.isnan(result).all() or (result == 2).all()


def test_a_signal_handler_that_waits_for_the_device_sees_the_abort(machine):
    job = stuck_job(machine, 2, allreduce)

    def handle(comm):
        x, saved = gpu.empty(COUNT, "float64"), []
        allreduce(comm, x)
        comm.barrier()
        if comm.rank == 1:
            time.sleep(1)
            os._exit(1)
        signal.signal(signal.SIGALRM, lambda *_: saved.append(x.numpy()))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(commlib.PeerLostError):
            comm.barrier()
        wait_until(lambda: saved)
        assert np.isnan(saved).all()

    job.start(handle)
    job.results([0], seconds=50)


def test_a_rank_that_dies_while_the_queue_of_launches_is_full(double_machine):
    job = double_machine.new_job(2)

    def fill(comm):
        x = comm.allreduce(ones())
        if comm.rank == 1:
            gpu.delay(100)
            signal.alarm(2)
        with pytest.raises(commlib.PeerLostError, match="rank 1"):  # noqa: PT012
            for _ in range(1000):
                allreduce(comm, x)
        assert np.isnan(x.numpy()).all()

    job.start(fill)
    job.results([0], seconds=50)


def test_aborted_results_are_nan_before_the_stream_reads_them(machine):
    job = machine.new_job(3)

    def queue(comm):
        inputs = [gpu.array(np.ones(6000, dtype)) for dtype in (*FLOATS, *COMPLEX)]
        whole, strided, received, target = (gpu.array(np.ones(6000)) for _ in range(4))

        def calls():
            results = [comm.allreduce(x, "mean") for x in inputs]
            results += [call(inputs[2]) for call in (comm.allgather, comm.alltoall)]
            results += [comm.reduce_scatter(inputs[2], "max"), comm.broadcast(target, root=2)]
            results.append(comm.allreduce(whole, out=whole))
            view = strided.view(lambda a: a[::2])
            results.append(comm.allreduce(view, out=view))
            send_from_the_last(comm, received)
            return results + [received] * (comm.rank == 0)

        good = calls()[0]
        comm._await_device()
        comm.barrier()
        gpu.delay(100 * (comm.rank == 2))
        results = calls()
        # As an optimizer's kernels would, these read the results as soon as the stream may.
        copies = [gpu.empty(x.memory.size // x.dtype.itemsize, x.dtype) for x in results]
        for copy, x in zip(copies, results, strict=True):
            copy.assign(x)
        comm.barrier()
        if comm.rank == 2:
            os._exit(1)
        gaps = np.isnan(copies.pop(11).numpy())
        assert gaps.tolist() == [True, False] * 3000
        assert [np.isnan(copy.numpy()).all() for copy in copies] == [True] * len(copies)
        assert (good.numpy() == 1).all()

    job.start(queue)
    job.results([0, 1], seconds=50)


def test_a_rank_that_aborts_does_not_pass_its_peers_a_wrong_result(machine):
    """Its kernels stop waiting, and those of the others then end as if they had the data."""
    job = machine.new_job(3)

    def abort(comm):
        x = comm.allreduce(ones())
        gpu.synchronize()
        gpu.delay(3 * (comm.rank == 2))
        request = comm.iallreduce(x, out=x)
        request.wait(60)
        comm.barrier()
        if comm.rank == 0:
            comm._break("a fault in the program")
        assert np.isnan(x.numpy()).all()
        with pytest.raises(commlib.CommError):
            request._await_device(60)

    job.run(abort)


def test_waiting_for_the_device_tells_good_results_from_aborted_ones(machine):
    job = machine.new_job(2)

    def wait(comm):
        comm._await_device()
        x = gpu.array(np.ones(COUNT, "int64"))
        comm.allreduce(x, out=x)
        gpu.delay(0.5)
        good = comm.iallreduce(x, out=x)
        good.wait(60)
        comm._await_device()
        assert good.done()

        gpu.delay(100 * comm.rank)
        bad = comm.iallreduce(x, out=x)
        bad.wait(60)
        for each in (bad, comm):
            with pytest.raises(commlib.StillPendingError, match="not done on the GPU"):
                each._await_device(0.05)
        comm.barrier()
        if comm.rank == 1:
            os._exit(1)
        for check in (comm._await_device, bad._await_device, comm._await_device):
            with pytest.raises(commlib.PeerLostError, match="rank 1 died"):
                check()
            comm.close()
        good._await_device()

    job.start(wait)
    job.results([0], seconds=50)


def test_a_rank_may_close_long_before_the_other(machine):
    job = machine.new_job(2)

    @job.run
    def _(comm):
        assert_device_works(comm)
        if comm.rank == 0:
            start = load_adjusted_time()
            comm.close()
            assert load_adjusted_time() - start < 20

    job.run(lambda comm: comm.close())
    assert job.stderr(0) == job.stderr(1) == ""
