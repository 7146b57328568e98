"""The PyTorch adapters over the double, where GPU calls are really queued, and really aborted."""

import contextlib
import importlib.util
import math
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import gpu_arrays as gpu
import pytest
from harness import wait_until

from commlib.errors import CommError, MismatchError, StillPendingError

pytestmark = [
    pytest.mark.parametrize("_machine", ["double"], indirect=True),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed"),
]

# More than a message that goes through the host.
COUNT = 5000


@pytest.fixture(scope="module")
def on_two(_machine, tmp_path_factory):
    """`@on_two` runs a function of the rank and a new group. The ranks use devices 1 and 2."""
    jobs = []

    def run(fn):
        if not jobs or jobs[-1][0].stopped:
            jobs.append((_machine.new_job(2), tmp_path_factory.mktemp("store") / "store"))
        job, store = jobs[-1]

        def on_rank(rank):
            import torch
            import torch.distributed as dist
            import torch_on_double as cuda

            import commlib.torch_distributed  # noqa: F401

            fn.__globals__.update(torch=torch, dist=dist, cuda=cuda)
            if not dist.is_initialized():
                torch.set_num_threads(1)
                cuda.install(rank + 1)
                dist.init_process_group("commlib", f"file://{store}", rank=rank, world_size=2)
            group = dist.new_group()
            result = fn(rank, group)
            dist.barrier()
            dist.destroy_process_group(group)
            assert cuda.contexts == {rank + 1}
            return result

        return job.run(on_rank, connect=False)

    yield run
    for job, _ in jobs:
        job.stop()


# Only the ranks import these, and `on_two` puts them here.
torch = dist = cuda = None


def ones(dtype="float32"):
    return cuda.tensor([1] * COUNT, getattr(torch, dtype))


def assert_works(group):
    for x in (torch.ones(2), ones()):
        dist.all_reduce(x, group=group)
        assert set(cuda.read(x) if x.is_cuda else x.tolist()) == {2}


def comm_of(group):
    return group._sequences.cuda.comm


@contextlib.contextmanager
def aborting(rank, comm, after_block=False):
    """Rank 1's GPU never starts the block's calls, and soon after their launch they are aborted."""
    comm.allreduce(x := ones(), out=x)
    comm._await_device()
    release, launches = cuda.hold() if rank else None, gpu.counted("nccl_launches")

    def abort():
        if rank == 1:
            wait_until(lambda: launches() != [0], 20)
            time.sleep(0 if after_block else 0.15)
            comm._break("the GPU has failed")
            release()

    with ThreadPoolExecutor() as pool:
        aborted = None if after_block else pool.submit(abort)
        yield
        dist.barrier()
        aborted.result() if aborted else abort()


# ---- Two sequences ----


def test_a_checkpoint_is_saved_beside_training(on_two, tmp_path):
    @on_two
    def _(rank, group):
        import torch.distributed.checkpoint as dcp

        assert_works(group)
        state, before = {"weight": torch.arange(4.0)}, group._sequences.cpu.count

        def train():
            dist.all_reduce(x := ones(), group=group)
            dist.barrier(group)
            assert set(cuda.read(x)) == {2}

        if rank == 0:
            train()
        saving = dcp.async_save(state, checkpoint_id=tmp_path, process_group=group)
        if rank == 1:
            wait_until(lambda: group._sequences.cpu.count > before)
            train()
        saving.result(60)
        loaded = {"weight": torch.zeros(4)}
        dcp.load(loaded, checkpoint_id=tmp_path, process_group=group)
        assert loaded["weight"].tolist() == [0, 1, 2, 3]


def test_a_barrier_completes_the_calls_of_both_sequences(on_two):
    @on_two
    def _(rank, group):
        on_cpu, on_gpu = list(torch.zeros(2, 1)), list(cuda.tensor([[0], [0]]))
        calls = [(on_cpu, torch.tensor([rank + 1.0])), (on_gpu, cuda.tensor([rank + 1]))]
        for outs, x in calls[:: 1 - 2 * rank]:
            dist.all_gather(outs, x, group, async_op=True)
        dist.barrier(group)
        assert [x.item() for x in (*on_cpu, *on_gpu)] == [1, 2, 1, 2]


def test_a_bad_argument_is_counted_in_the_sequence_of_its_tensors(on_two):
    @on_two
    def _(rank, group):
        outs = None if rank else [ones()]
        with pytest.raises(MismatchError if rank else ValueError, match="group has 2 ranks"):
            dist.gather(ones(), outs, 0, group)
        assert_works(group)


def test_a_message_goes_between_a_cpu_and_a_cuda_tensor(on_two):
    @on_two
    def _(rank, group):
        x = ones() if rank else torch.zeros(COUNT)
        (dist.send if rank else dist.recv)(x, 1 - rank, group)
        assert set(x.tolist()) == {1}


def test_ranks_that_disagree_on_the_device_are_told(on_two):
    @on_two
    def errors(rank, _):
        from commlib.torch_distributed import deadlocks

        with mock.patch.object(deadlocks, "_SECONDS_BETWEEN_CHECKS", 0.02):
            group = dist.new_group(timeout=timedelta(seconds=30))
            # To be late is no deadlock.
            for x in (torch.ones(1), ones()):
                time.sleep(0.15 * rank)
                dist.all_reduce(x, group=group)
            with pytest.raises(CommError) as caught:
                dist.all_reduce(ones() if rank else torch.ones(COUNT), group=group)
        dist.destroy_process_group(group)
        return str(caught.value)

    assert any("pass the same kind of tensor on all ranks" in error for error in errors)


def test_a_group_for_one_kind_of_device_refuses_the_other(on_two):
    @on_two
    def _(rank, _):
        for kind, good, bad in [("cpu", torch.ones(1), ones()), ("cuda", ones(), torch.ones(1))]:
            group = dist.new_group(backend=f"{kind}:commlib")
            assert group._device_types == [torch.device(kind)]
            with pytest.raises(TypeError if rank else MismatchError, match="so it takes no"):
                dist.all_reduce(bad if rank else good, group=group)
            with pytest.raises(TypeError, match="so it takes no"):
                dist.send(bad, 1 - rank, group)
            dist.all_reduce(good, group=group)
            dist.barrier(group)
            assert good[0] == 2
            dist.destroy_process_group(group)


# ---- Streams, threads and batches ----


def test_each_stream_that_waits_sees_the_result(on_two):
    @on_two
    def _(rank, group):
        assert_works(group)
        for way in ("work", "future", "second wait"):
            x = ones()
            threading.Timer(0.1, cuda.hold()).start()
            work = dist.all_reduce(x, group=group, async_op=True)
            if way == "second wait":
                work.wait()
            with torch.cuda.stream(torch.cuda.Stream(x.device)):
                (work.get_future() if way == "future" else work).wait()
                assert set(cuda.read(x)) == {2}


def test_results_that_another_stream_copies_are_kept_from_the_allocator(on_two):
    @on_two
    def _(rank, group):
        outs, recorded = [ones(), ones()], set()
        with mock.patch.object(
            torch.Tensor, "record_stream", lambda x, _: recorded.add(x.data_ptr())
        ):
            dist.all_gather(outs, ones(), group, async_op=True).get_future().wait()
        assert recorded >= {out.data_ptr() for out in outs}


def test_a_future_makes_no_context_on_another_gpu(on_two):
    @on_two
    def _(rank, group):
        called = threading.Event()
        work = dist.all_reduce(ones(), group=group, async_op=True)
        work.get_future().add_done_callback(lambda _: called.set())
        assert called.wait(60)
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: work.get_future().done()).result()
        assert cuda.contexts == {rank + 1}


def test_the_compression_hook_makes_no_context_on_another_gpu_and_few_threads(on_two):
    @on_two
    def _(rank, _):
        import commlib.torch as hvd
        from commlib.torch.ddp import compression_hook

        hvd.init()
        x, compressor, threads = ones(), hvd.Compression.onebit(), set()
        parts = {"index": 0, "buffer": x, "parameters": [x], "gradients": [x]}
        bucket = types.SimpleNamespace(**{k: lambda v=v: v for k, v in parts.items()})
        publish = torch.futures.Future.set_result

        def set_result(*arguments):
            threads.add(threading.current_thread())
            publish(*arguments)

        with mock.patch.object(torch.futures.Future, "set_result", set_result):
            for _ in range(10):
                assert set(cuda.read(compression_hook(compressor, bucket).wait())) == {1}
        hvd.allreduce_async_(x, op=hvd.Sum)
        wait_until(lambda: set(x.tolist()) == {2})  # on the engine's own thread
        hvd.shutdown()
        assert cuda.contexts == {rank + 1}
        assert len(threads) < 5


@pytest.mark.parametrize("way", ["batch_isend_irecv", "_coalescing_manager"])
def test_a_batch_of_messages_is_one_launch(on_two, way):
    @on_two
    def _(rank, group):
        def exchange(pairs):
            outs = [ones() for _ in range(pairs)]
            messages = [(dist.isend, cuda.tensor([rank + 5] * COUNT)) for _ in outs]
            messages += [(dist.irecv, out) for out in outs]
            if way == "batch_isend_irecv":
                batch = [dist.P2POp(post, x, 1 - rank, group) for post, x in messages]
                works = dist.batch_isend_irecv(batch)
                assert len(works) == len(messages)
            else:
                with dist._coalescing_manager(group, outs[0].device, async_ops=True) as block:
                    for post, x in messages:
                        post(x, 1 - rank, group)
                        time.sleep(0.003)  # in which a lone message would be launched
                works = [block]
            for work in works:
                work.wait()
            assert {value for out in outs for value in cuda.read(out)} == {6 - rank}

        def is_one_launch():
            launches = gpu.counted("nccl_launches")
            exchange(2)
            most = torch.tensor(launches())
            dist.all_reduce(most, dist.ReduceOp.MAX, group)
            return most.item() == 1

        exchange(1)
        # A launch does not wait long for a rank that has been descheduled.
        wait_until(is_one_launch)


def test_a_plain_call_adds_no_cuda_call_and_no_copy(on_two):
    @on_two
    def _(rank, group):
        assert_works(group)
        limit = gpu.knob("memory_limit")
        gpu.knob("memory_limit", 0)
        cuda.calls.clear()
        for async_op in (False, True):
            whole = cuda.tensor([[rank + 1] * COUNT] * 2)
            for call, tensors, expected in [
                (dist.all_reduce, [whole], {3}),
                (dist.reduce_scatter_tensor, [whole[rank], whole], {3, 6}),
                (dist.all_gather_into_tensor, [whole, whole[rank]], {6}),
            ]:
                if work := call(*tensors, group=group, async_op=async_op):
                    work.wait()
                assert set(cuda.read(whole.view(-1))) == expected
        gpu.knob("memory_limit", limit)
        assert not cuda.calls


# ---- Aborts ----


def test_an_aborted_float_is_nan_and_every_way_to_ask_reports_it(on_two):
    @on_two
    def _(rank, group):
        xs = [ones() for _ in range(5)]
        with aborting(rank, comm_of(group), after_block=True):
            works = [dist.all_reduce(x, group=group, async_op=True) for x in xs]
            future = works[3].get_future()
            for each in (*works, future):
                each.wait()
            assert not works[0].is_completed()
        assert all(math.isnan(value) for x in xs for value in cuda.read(x))
        wait_until(works[4].is_completed)
        assert not works[1].is_success()
        assert isinstance(works[2].exception(), CommError)
        for each in (works[0], future):
            with pytest.raises(CommError):
                each.wait()


def backward_with_a_reduction(group):
    def reduce(_):
        future = dist.all_reduce(ones(), group=group, async_op=True).get_future()
        assert future.done()  # with no other thread

    leaf = torch.ones(1, requires_grad=True)
    leaf.register_hook(reduce)
    leaf.sum().backward()


def then(call):
    return lambda group: (dist.all_reduce(ones(), group=group), call(group))


RELIANCES = {
    "integers": lambda group: dist.all_reduce(ones("int64"), group=group),
    "async integers": lambda g: dist.all_reduce(ones("uint8"), group=g, async_op=True).wait(),
    "a timeout": lambda g: dist.all_reduce(ones(), group=g, async_op=True).wait(timedelta(1)),
    "backward": backward_with_a_reduction,
    "barrier": then(lambda group: dist.barrier(group)),
    "a CPU collective": then(lambda group: dist.all_gather_object([0, 0], "saved", group)),
    "shutdown": then(lambda group: group.shutdown()),
}


@pytest.mark.parametrize("reliance", RELIANCES)
def test_what_relies_on_a_result_waits_for_it_and_raises(on_two, reliance):
    @on_two
    def _(rank, group):
        with aborting(rank, comm_of(group)), pytest.raises(CommError):
            RELIANCES[reliance](group)
        with pytest.raises(CommError):
            dist.all_reduce(torch.ones(1), group=group)


def test_a_wait_for_the_gpu_ends_at_its_timeout(on_two):
    @on_two
    def _(rank, group):
        assert_works(group)
        release = cuda.hold()
        work = dist.all_reduce(x := ones(), group=group, async_op=True)
        work.wait()
        with pytest.raises(StillPendingError):
            work.wait(timedelta(seconds=0.05))
        release()
        work.wait(timedelta(seconds=60))
        assert set(x.tolist()) == {2}


def barrier_with_a_timeout(group, timeout):
    options = torch._C._distributed_c10d.BarrierOptions()
    options.asyncOp, options.timeout = False, timeout
    group.barrier(options)


def on_another_thread(call):
    """There a barrier is in the CPU sequence."""

    def run(*arguments):
        with ThreadPoolExecutor() as pool:
            pool.submit(call, *arguments).result()

    return run


def wait_for_a_blocking_call(group, timeout):
    options = dist.AllreduceOptions()
    options.asyncOp = False
    group.allreduce([ones()], options).wait(timeout)


TIMED_WAITS = {
    "async barrier": lambda group, timeout: dist.barrier(group, async_op=True).wait(timeout),
    "barrier": barrier_with_a_timeout,
    "monitored_barrier": lambda group, timeout: group.monitored_barrier(timeout),
    "another thread": on_another_thread(lambda group, timeout: group.monitored_barrier(timeout)),
    "blocking call": wait_for_a_blocking_call,
}


@contextlib.contextmanager
def gpu_busy_with_a_call(group):
    """The block must end before the GPU does."""
    assert_works(group)
    x, release = ones(), cuda.hold()
    (timer := threading.Timer(10, release)).start()
    dist.all_reduce(x, group=group)
    yield
    assert timer.is_alive()
    timer.cancel()
    dist.barrier()
    release()
    dist.barrier(group)
    assert set(x.tolist()) == {2}
    assert_works(group)


@pytest.mark.parametrize("wait", TIMED_WAITS)
def test_no_timeout_overruns_while_the_gpu_is_busy(on_two, wait):
    @on_two
    def _(rank, group):
        with gpu_busy_with_a_call(group), pytest.raises(StillPendingError):
            TIMED_WAITS[wait](group, timedelta(seconds=0.3))


def test_a_barriers_timeout_covers_the_other_sequence(on_two):
    @on_two
    def _(rank, _):
        group = dist.new_group(timeout=timedelta(seconds=10))
        assert_works(group)
        x = torch.ones(1)
        if rank == 0:
            dist.all_reduce(x, group=group, async_op=True)
            with pytest.raises(StillPendingError):
                group.monitored_barrier(timedelta(seconds=0.3))
        else:
            dist.barrier(group)
        dist.barrier()
        if rank == 1:
            dist.all_reduce(x, group=group)
        dist.barrier(group)
        assert x == 2
        dist.destroy_process_group(group)


def test_async_calls_do_not_wait_for_the_gpu(on_two):
    @on_two
    def _(rank, group):
        with gpu_busy_with_a_call(group):
            barrier = dist.barrier(group, async_op=True)
            dist.all_reduce(x := torch.ones(1), group=group, async_op=True).wait()
            assert x == 2
            time.sleep(0.1)
            assert not barrier.is_completed()


def test_an_async_cpu_collective_does_not_carry_an_aborted_result(on_two):
    @on_two
    def _(rank, group):
        with aborting(rank, comm_of(group), after_block=True):
            dist.all_reduce(x := ones(), group=group)
        total = torch.tensor(cuda.read(x)).sum()
        with pytest.raises(CommError):
            dist.all_reduce(total, group=group, async_op=True).wait()


def test_abort_does_not_wait_for_the_gpu(on_two):
    @on_two
    def _(rank, group):
        assert_works(group)
        release = cuda.hold() if rank else None
        dist.all_reduce(x := ones(), group=group)
        dist.barrier()
        if rank == 0:
            group.abort()
            assert all(map(math.isnan, cuda.read(x)))
        dist.barrier()
        if release:
            release()
            group.abort()


OPTIMIZERS = ["average", "skip_synchronize", "closure", "adasum", "algorithm", "module", "integers"]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_raises_before_it_changes_the_weights(on_two, kind):
    @on_two
    def _(rank, _):
        import commlib.torch as hvd
        from commlib.torch.parallel import DistributedDataParallel
        from commlib.training.algorithms import LocalSGD

        hvd.init()
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        if kind == "module":
            model = DistributedDataParallel(model)
        else:
            how = {"adasum": {"op": hvd.Adasum}, "algorithm": {"algorithm": LocalSGD()}}
            optimizer = hvd.DistributedOptimizer(optimizer, **how.get(kind, {}))

        def backward():
            model(torch.ones(2)).sum().backward()

        def reduce(dtype="float32"):
            hvd.allreduce_(ones(dtype), op=hvd.Sum)

        def step():
            if kind == "integers":
                return reduce("int32")
            if kind == "closure":
                return optimizer.step(lambda: (backward(), reduce()))
            if kind == "module":
                reduce()
                backward()
            else:
                backward()
                reduce()
            with optimizer.skip_synchronize() if "skip" in kind else contextlib.nullcontext():
                return optimizer.step()

        backward()
        optimizer.step()
        optimizer.zero_grad()
        weights = [parameter.tolist() for parameter in model.parameters()]
        with aborting(rank, hvd.global_process_set.negotiator().comm), pytest.raises(CommError):
            step()
        assert [parameter.tolist() for parameter in model.parameters()] == weights
        hvd.shutdown()
