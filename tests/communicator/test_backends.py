"""What is particular to external back ends. `make test-borrowed` adds the shared suite."""

import importlib
import os
import signal
import sys
from unittest import mock

import numpy as np
import pytest
from harness import assert_same, assert_works, call, check_every_collective, reduced, samples

import commlib
from commlib import CommError, MismatchError, PeerLostError
from commlib.errors import StillPendingError

BACKENDS = ["gloo", "openmpi"]


def backend_class(comm):
    if comm.backend == "mpi":
        from commlib.communicator.backends.mpi_backend import MpiBackend as kind
    else:
        from commlib.communicator.backends.torch_backend import TorchBackend as kind
    return kind


def spying(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


@pytest.mark.parametrize("backend", [*BACKENDS, "mpich"])
def test_the_library_carries_every_collective(pool, backend):
    @pool.on_ranks(backend, 3)
    def _(comm):
        kind = backend_class(comm)
        for name, times in [("allreduce", 5), ("broadcast", 1), ("allgather", 1), ("alltoall", 4)]:
            with spying(kind, name) as spy:
                check_every_collective(comm, 10_001, "float32", blocking=times > 1)
            assert spy.call_count == times


@pytest.mark.parametrize("backend", BACKENDS)
def test_reductions_that_libraries_get_wrong_stay_with_commlib(pool, backend):
    @pool.on_ranks(backend, 3)
    def _(comm):
        assert np.isnan(comm.allreduce(np.full(99, np.nan if comm.rank == 1 else 0.0), "max")).all()
        assert (comm.allreduce(np.full(999, 100, np.int8)) == 44).all()


def test_a_float16_mean_does_not_overflow(pool):
    @pool.on_ranks("gloo", 3)
    def _(comm):
        x = np.full(999, 40000, np.float16)
        assert_same(comm.allreduce(x, "mean"), x)
        assert_same(comm.reduce_scatter(x, "mean"), x[:333])


@pytest.mark.parametrize("backend", BACKENDS)
def test_groups_and_requests_side_by_side(pool, backend):
    @pool.on_ranks(backend, 3)
    def _(comm):
        inputs = samples(3, 50_000, "int64")
        x = inputs[comm.rank]
        with comm.split(comm.rank % 2, key=-comm.rank) as group:
            assert group.backend == comm.backend
            requests = [comm.iallreduce(x), group.iallgather(x), comm.iallreduce(x, "prod")]
            assert_works(comm)
            mine = [inputs[1]] if comm.rank == 1 else inputs[::-2]
            expected = [reduced(inputs), np.concatenate(mine), reduced(inputs, "prod")]
            for request, value in zip(requests, expected, strict=True):
                assert_same(request.wait(), value)


def test_a_wait_that_runs_out_breaks_nothing(pool):
    @pool.on_ranks("gloo", 3)
    def _(comm):
        note = np.zeros(1)
        if comm.rank == 2:
            comm.recv(note, 0)
        request = comm.iallreduce(1.0)
        if comm.rank == 0:
            with pytest.raises(StillPendingError):
                request.wait(0.1)
            comm.send(note, 2)
        assert request.wait() == 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_training(pool, backend):
    pytest.importorskip("torch")

    @pool.on_ranks(backend, 3, connect=False)
    def _(rank):
        import commlib.torch as hvd

        hvd.init()
        kind = backend_class(hvd.global_process_set.negotiator().comm)
        with spying(kind, "allreduce") as spy:
            check_training(rank, "cpu")
        assert spy.call_count >= 4
        hvd.shutdown()


def check_training(rank, device):
    """Three ranks with a third of each batch must follow one process that has all of it."""
    import torch

    import commlib.torch as hvd

    def start(seed, where):
        torch.manual_seed(seed)
        weights = [torch.randn(shape).to(where).requires_grad_() for shape in [(5, 7), (7,)]]
        return weights, torch.optim.SGD(weights, 0.05, momentum=0.9, foreach=False)

    def step(weights, optimizer, batch):
        optimizer.zero_grad()
        (batch @ weights[0] + weights[1]).tanh().square().mean().backward()
        optimizer.step()

    torch.set_num_threads(1)
    (expected, alone), (weights, optimizer) = start(0, "cpu"), start(rank, device)
    named = [("w", weights[0]), ("b", weights[1])]
    hvd.broadcast_parameters(named, 0)
    optimizer = hvd.DistributedOptimizer(optimizer, named)
    kept = []
    # Enough steps for the replicas to be compared.
    for batch in torch.randn(12, 12, 5, generator=torch.Generator().manual_seed(1)):
        step(expected, alone, batch)
        step(weights, optimizer, batch[rank::3].contiguous().to(device))
        kept.append((weights[0].grad, expected[0].grad))
        hvd.broadcast_optimizer_state(optimizer, 0)
    for ours, theirs in [*zip(weights, expected, strict=True), *kept]:
        torch.testing.assert_close(ours.detach().cpu(), theirs.detach())


@pytest.mark.parametrize(
    ("failure", "error", "words"),
    [
        ("dies", PeerLostError, "rank 1 died"),
        ("freezes", PeerLostError, "rank 1 .* did not respond"),
        ("fails", CommError, "rank 1 failed inside a call"),
    ],
)
@pytest.mark.thorough
def test_a_rank_that_never_reaches_the_library(new_job, failure, error, words):
    job = new_job(2, "gloo")

    def fail(*_):
        if failure != "fails":
            os.kill(os.getpid(), signal.SIGKILL if failure == "dies" else signal.SIGSTOP)
        raise OSError("the card is on fire")

    def body(comm):
        assert_works(comm)
        if comm.rank == 1:
            backend_class(comm).allreduce = fail
        wanted = (CommError, "the card is on fire") if comm.rank else (error, words)
        for _ in range(2):
            with pytest.raises(wanted[0], match=wanted[1]):
                comm.allreduce(np.ones(1000))

    job.start(body, heartbeat_timeout=3 if failure == "freezes" else 60)
    job.results([0, 1] if failure == "fails" else [0])


def test_mpi_needs_its_own_launcher(new_job):
    from mpi_job import LOOPBACK_ONLY, find_mpi

    packages = str(find_mpi("mpich")[1])

    def body(rank):
        os.environ.update(LOOPBACK_ONLY)
        with mock.patch.dict(sys.modules, mpi4py=None), pytest.raises(CommError, match="mpi4py"):
            commlib.init(backend="mpi")
        sys.path.append(packages)
        with pytest.raises(CommError, match="start them with the mpirun"):
            commlib.init(backend="mpi")

    new_job(2).run(body, connect=False)


# ---- A device that has no plugin ----


@pytest.fixture(scope="module")
def on_npus(tmp_path_factory):
    from harness import Pool

    registration = pytest.importorskip("torch.utils.backend_registration")
    if not hasattr(registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this PyTorch cannot be given a device in Python")
    pool = Pool(tmp_path_factory)

    def on_ranks(layout="shm", **options):
        pool.on_ranks("shm", 3)(lambda _: importlib.import_module("foreign_device").install())
        return pool.on_ranks(layout, 3, **options)

    yield on_ranks
    pool.stop()


class OnNpu:
    """A communicator that takes NumPy arrays to the device, and brings results back."""

    def __init__(self, comm):
        self._comm, self.rank, self.size = comm, comm.rank, comm.size

    def __getattr__(self, name):
        import torch

        def there(x):
            return torch.from_numpy(x.copy()).to("npu") if isinstance(x, np.ndarray) else x

        def back(result):
            assert result is None or result.device.type == "npu"
            return result if result is None else result.cpu().numpy()

        def method(x, *args, **kwargs):
            moved = torch.empty(0, device="npu") if x is None else there(x)
            kwargs = {k: moved if v is x else there(v) for k, v in kwargs.items()}
            result = getattr(self._comm, name)(moved, *args, **kwargs)
            if name.startswith("i"):
                return mock.Mock(wait=lambda *limit: back(result.wait(*limit)))
            return back(result)

        return method


@pytest.mark.parametrize("blocking", [True, False])
def test_the_device_selects_the_back_end(on_npus, blocking):
    @on_npus()
    def _(comm):
        from foreign_device import calls

        calls.clear()
        check_every_collective(comm, 100, "float32")
        assert not calls
        for dtype, reductions in [("float32", 5), ("int16", 0)]:
            calls.clear()
            check_every_collective(OnNpu(comm), 1000, dtype, blocking)
            assert (calls.count("allreduce"), calls.count("alltoall_base")) == (reductions, 4)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_device_keeps_off_its_own_library_between_hosts_with_no_rdma(on_npus, blocking):
    def uses_library(comm):
        import torch
        from foreign_device import calls

        calls.clear()
        check_every_collective(OnNpu(comm), 1000, "float32", blocking)
        x = torch.full([3], comm.rank).to("npu")
        assert call(comm, "broadcast", blocking, x, root=comm.size - 1) is x
        assert x.cpu().tolist() == [comm.size - 1] * 3
        return bool(calls)

    def body(comm):
        with comm.split(comm.rank == 1) as one_host:
            return uses_library(comm), uses_library(one_host)

    assert on_npus("mixed")(body) == [(False, True)] * 3
    for choice in ({"encryption": "off"}, {"backend": "torch"}):
        assert on_npus("mixed", **choice)(uses_library) == [True] * 3


@pytest.mark.parametrize("blocking", [True, False])
def test_mistakes_on_a_device_break_nothing(on_npus, blocking):
    @on_npus()
    def _(comm):
        import torch

        x = torch.ones(6, 2).to("npu")
        for arguments, error, words in [
            ({"x": x[1:]}, MismatchError, r"float32\[5, 2\]"),
            ({"x": x.cpu()}, MismatchError, "one kind of device"),
            ({"x": x, "out": x.cpu()}, TypeError, "both be on npu:0"),
            ({"x": x, "out": x[1:]}, ValueError, "out is"),
            ({"x": x, "op": "avg"}, ValueError, "op must"),
            ({"x": x, "average": True}, TypeError, "average"),
        ]:
            with pytest.raises(MismatchError if comm.rank else error, match=words):
                call(comm, "allreduce", blocking, **({"x": x} if comm.rank else arguments))
            column = x[:, 0].clone()
            assert comm.allreduce(x[:, 1], out=column) is column
            assert column.cpu().tolist() == [3] * 6


def test_training_on_a_device(on_npus):
    @on_npus(connect=False)
    def _(rank):
        import torch
        from foreign_device import calls

        import commlib.torch as hvd

        hvd.init()
        calls.clear()
        check_training(rank, "npu")
        assert calls.count("allreduce") >= 4
        if rank:
            pair = [torch.ones(3).to("npu"), torch.ones(2, 2).to("npu")]
            sums = hvd.grouped_allreduce(pair, op=hvd.Sum, prescale_factor=2, postscale_factor=3)
            assert [each.cpu().unique().item() for each in sums] == [12, 12]
        hvd.join()
        hvd.shutdown()


def test_the_doctor_names_the_back_ends(on_npus):
    from mpi_job import find_mpi

    packages = str(find_mpi("openmpi")[1])

    @on_npus(connect=False)
    def summaries(rank):
        from commlib.doctor.checks.backends import check_backends
        from commlib.doctor.facts import FrameworkFacts
        from commlib.doctor.probes import backends, frameworks

        sys.path.append(packages)
        found = backends.of_torch(frameworks.FRAMEWORK_APIS["torch"]().module)
        facts = FrameworkFacts("2.0", cuda=None, devices=0, plugin=None, backends=found)
        return [finding.summary for finding in check_backends(backends.mpi(), facts)]

    mpi, cpu, npu = summaries[0]
    assert "COMMLIB_BACKEND=mpi, CPU tensors go to Open MPI" in mpi
    assert cpu.endswith("CPU tensors go to PyTorch's gloo")
    assert npu == "tensors on npu (1 device(s)) go to PyTorch's hccl"
