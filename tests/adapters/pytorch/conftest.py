"""Three ranks that have imported PyTorch, which all these tests share, since that takes seconds."""

import contextlib
import functools
import sys
import types
from unittest import mock

import cloudpickle
import gpus
import pytest

_WAYS = ["cpu", "two hosts", "imitated gpu", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(scope="package")
def torch_pool(tmp_path_factory):
    from harness import Pool

    pool = Pool(tmp_path_factory)
    yield pool
    pool.stop()


def _run(pool, way, fn):
    cloudpickle.register_pickle_by_value(sys.modules[fn.__module__])

    def on_rank(rank):
        import torch

        import commlib.torch as hvd

        torch.set_num_threads(1)
        torch.manual_seed(0)
        hvd.init()
        try:
            with _device(way, rank):
                result = fn(rank)
            hvd.barrier()
            return result
        finally:
            hvd.shutdown()

    return pool.on_ranks("mixed" if way == "two hosts" else "shm", 3, connect=False)(on_rank)


def _device(way, rank):
    if way == "gpu":
        return gpus.take_torch_gpu(rank, 3)
    return _imitated_gpu() if way == "imitated gpu" else contextlib.nullcontext()


@contextlib.contextmanager
def _imitated_gpu():
    """Send CPU tensors down the path of CUDA tensors, with streams that do nothing."""
    import torch

    import commlib.torch as hvd
    from commlib.torch import cuda, gradient, joining, state, tensors

    def pack(parts, flat, factor):
        flat.copy_(torch.cat([part.reshape(-1) * factor for part in parts]))

    def unpack(parts, flat, factor):
        for part, values in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
            part.copy_(values.view(part.shape) * factor)

    def device_ops_of(tensor, name=None, check=tensors.device_ops_of):
        check(tensor, name)
        return device_ops

    stream = types.SimpleNamespace(record_event=object, wait_event=lambda _: None)
    streams = dict.fromkeys(["Stream", "current_stream"], lambda *_, **__: stream)
    streams |= dict.fromkeys(["device", "stream"], contextlib.nullcontext)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **streams))
        device_ops = cuda.CudaOps(torch.device("cpu"))
        for owner, name, value in [
            (torch.Tensor, "record_stream", lambda *_: None),
            (cuda, "_core", types.SimpleNamespace(pack=pack, unpack=unpack)),
            (joining, "cuda_ops", lambda _: device_ops),
            (hvd, "join", functools.partial(hvd.join, 0)),
            *((module, "device_ops_of", device_ops_of) for module in (tensors, gradient, state)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        yield


@pytest.fixture
def on_cpus(torch_pool):
    """`@on_cpus` runs a function of the rank on three ranks, between `init` and `shutdown`."""
    return functools.partial(_run, torch_pool, "cpu")


@pytest.fixture
def on_cuda(torch_pool):
    """The same, with a GPU as the default device. Ranks share one where there are too few."""
    gpus.require_torch_gpu()
    return functools.partial(_run, torch_pool, "gpu")


@pytest.fixture(params=_WAYS)
def everywhere(request, torch_pool):
    """The same, in each way that tensors can travel."""
    if request.param == "gpu":
        gpus.require_torch_gpu()
    return functools.partial(_run, torch_pool, request.param)
