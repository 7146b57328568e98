"""Errors stay commlib's, and nothing hangs."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
from harness import SHORT_TIMEOUT, wait_until
from interrupts import interrupt_inside

import commlib
from commlib.errors import CommError, CommTimeoutError, MismatchError, PeerLostError

torch = pytest.importorskip("torch")
dist = torch.distributed


def assert_works():
    dist.all_reduce(x := torch.ones(1))
    assert x == 3


def ddp_loss(group=None, **options):
    layer = torch.nn.Linear(4, 4)
    model = torch.nn.parallel.DistributedDataParallel(layer, process_group=group, **options)
    return model, model(torch.ones(4)).sum()


def test_a_mismatch_raises_on_every_rank_however_it_is_waited_for(on_three):
    @on_three
    def _(rank):
        x = torch.ones(5 if rank == 2 else 4)
        with pytest.raises(MismatchError, match=r"rank 2 +allreduce\(sum\) float32\[5\]"):
            dist.all_reduce(x)
        work = dist.all_reduce(x, async_op=True)
        for wait in (work.wait, work.wait, work.get_future().wait):
            with pytest.raises(MismatchError):
                wait()
        with work._calls[0]._lock:  # as the future's thread may, at any time
            assert work.is_completed()
            assert isinstance(work.exception(), MismatchError)
            assert not work.is_success()
        with pytest.raises(RuntimeError, match="MismatchError"):
            work.get_future().then(lambda future: future.value()).wait()
        with pytest.raises(MismatchError):
            dist.all_gather_into_tensor(torch.zeros(3 * len(x)), x)
        assert x.eq(1).all()
        assert_works()


@pytest.mark.parametrize(
    ("bad_call", "message"),
    [
        (lambda x: dist.all_gather([x], x), "1 tensors, but the group has 3"),
        (lambda x: dist.all_gather_into_tensor(x, x), "4 elements, but must have 12"),
        (lambda x: dist.reduce_scatter_tensor(x, x), "4 elements, but must have 12"),
        (lambda x: dist.all_to_all_single(x, x), "4 rows, which 3 ranks cannot share"),
        (lambda x: dist.all_to_all_single(x, x, [1, 1, 1], [1, 1, 2]), "output_split_sizes"),
        (lambda x: dist.all_reduce(x, dist.ReduceOp.BAND), "needs integers"),
        (lambda x: dist.all_reduce(x.bool(), dist.ReduceOp.AVG), "mean"),
        (lambda x: dist.all_reduce(x.to_sparse(), dist.ReduceOp.MAX), "only be summed"),
        (lambda x: dist.broadcast(x.to_sparse(), 0), "only all_reduce takes a sparse"),
        (lambda x: dist.group.WORLD.allreduce([x, x[1:]]), "same dtype, shape and device"),
        (lambda x: dist.group.WORLD.allreduce([]), "its list is empty"),
        (lambda x: dist.group.WORLD.allgather([[x] * 3], [x, x]), "2 lists of 6 outputs"),
    ],
)
def test_one_ranks_bad_argument_reaches_the_others(on_three, bad_call, message):
    @on_three
    def _(rank):
        with pytest.raises((TypeError, ValueError) if rank == 1 else MismatchError, match=message):
            bad_call(torch.ones(4)) if rank == 1 else dist.barrier()
        assert_works()


def test_a_call_that_fits_no_overload_is_refused(on_three):
    @on_three
    def _(rank):
        group, x = dist.group.WORLD, torch.ones(1)
        with pytest.raises(TypeError, match="exactly one of the arguments tensors and tensor"):
            group.allreduce([x], tensor=x)
        with pytest.raises(TypeError, match="takes its root, op and timeout from them"):
            group.broadcast([x], dist.BroadcastOptions(), root=1)
        with pytest.raises(TypeError, match="must be a timedelta"):
            group.barrier(timeout="soon")
        assert_works()


def test_a_mismatch_among_several_collectives_closes_the_group(on_three):
    @on_three
    def _(rank):
        group = dist.new_group()
        with pytest.raises(CommError, match="the group is closed"):
            dist.all_reduce_coalesced([torch.ones(rank + 1), torch.ones(1)], group=group)
        with pytest.raises(CommError):
            dist.barrier(group)
        dist.destroy_process_group(group)


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("cpu:gloo,cuda:commlib", "Pass 'commlib' alone"),
        ("cpu:commlib,cuda:nccl", "Pass 'commlib' alone"),
        ("cpu:commlib,xpu:commlib", "serves only cpu and cuda"),
    ],
)
def test_a_back_end_string_that_cannot_be_honoured_is_refused(on_three, backend, reason):
    @on_three
    def _(rank):
        with pytest.raises(ValueError, match=f"'{backend}' cannot work.*{reason}") as caught:
            dist.new_group(backend=backend)
        # The traceback keeps Gloo's half of the group, to which a peer may still be connecting.
        dist.barrier()
        del caught
        group = dist.new_group(backend="cpu:commlib,cuda:commlib")
        dist.all_reduce(x := torch.ones(1), group=group)
        assert x == 3
        dist.destroy_process_group(group)


def test_an_external_back_ends_request_can_be_awaited_as_one_on_a_gpu_is(on_three):
    """ROCm's tensors say that they are on CUDA, and their calls go to an external back end."""

    @on_three
    def _(rank):
        with commlib.init(backend="torch") as comm:
            comm.iallreduce(x := torch.ones(2), out=x)._await_device(60)
        assert x.tolist() == [3, 3]


def test_the_deadlock_detector_stops_using_a_store_that_has_ended():
    from commlib.torch_distributed import deadlocks

    sequences, store = mock.Mock(), mock.Mock()
    sequences.cpu.awaited = {threading.main_thread().ident: 1}
    store.set.side_effect = dist.DistNetworkError("Broken pipe")
    detector = deadlocks.DeadlockDetector(sequences, store)
    for _ in range(10):
        detector.poll()
    assert store.set.call_count == 1


def test_a_groups_timeout_names_the_late_rank(on_three):
    @on_three
    def _(rank):
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=SHORT_TIMEOUT))
        if rank != 2:
            with pytest.raises(CommTimeoutError) as caught:
                dist.barrier(group)
            assert caught.value.ranks == [2]
        assert_works()
        dist.destroy_process_group(group)


def test_ctrl_c_ends_ddps_backward_pass(on_three):
    @on_three
    def _(rank):
        group = dist.new_group()
        _model, loss = ddp_loss(group)
        if rank == 0:
            interrupt_inside("_advance")
            with pytest.raises(KeyboardInterrupt):
                loss.backward()
        assert_works()
        dist.destroy_process_group(group)


def test_ddp_survives_a_failure_where_it_waits_first(on_three):
    @on_three
    def _(rank):
        # With a static graph, the first step reduces and waits within one piece of C++.
        group = dist.new_group()
        _model, loss = ddp_loss(group, static_graph=True)
        dist.barrier()
        if rank != 0:
            with pytest.raises(RuntimeError, match="rank 0 exited or closed"):
                loss.backward()
        dist.destroy_process_group(group)


def test_a_dead_rank_ends_ddps_backward_pass(on_three, tmp_path):
    def step(rank):
        _model, loss = ddp_loss()
        dist.barrier()
        if rank == 1:
            wait_until((tmp_path / "waiting").exists)
            os.kill(os.getpid(), signal.SIGKILL)
        # One rank is in the backward pass by then, and the other starts it after the death.
        if rank == 0:
            loss.register_hook(lambda _: (tmp_path / "waiting").touch())
        else:
            with pytest.raises(PeerLostError):
                dist.recv(torch.zeros(1), 1)
        with pytest.raises(PeerLostError) as caught:
            loss.backward()
        return caught.value.ranks

    assert on_three.start(step).results([0, 2]) == [[1], [1]]
    on_three.stop()


def test_two_threads_take_turns_to_wait_for_a_call_on_a_gpu():
    """The core refuses a second waiter, and a future's thread may be the first."""
    from commlib.torch_distributed.calls import PendingCall

    waiting = threading.Lock()

    def wait(timeout=None):
        assert waiting.acquire(blocking=False)
        time.sleep(0.02)
        waiting.release()

    sequence = mock.MagicMock()
    sequence.comm.ibarrier.return_value.wait = wait
    step = mock.Mock(call="barrier", arguments={}, finish=None, wait=None)
    call = PendingCall(sequence, [step], [], torch.device("cuda", 0))
    call.wait()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: call.wait(), range(3)))
