"""The frameworks' own CUDA tensors, which no double can stand in for.

The same checks run on their CPU tensors, with NumPy in CuPy's place.
"""

import importlib.util
import os

import numpy as np
import pytest
from harness import assert_same, reduced, samples

from commlib.communicator import devices, tensors

# Long enough for a few calls to be made meanwhile: two seconds at 2 GHz.
BUSY_CYCLES = 4_000_000_000

SPIN = """
extern "C" __global__ void spin(long long cycles) {
  const long long end = clock64() + cycles;
  while (clock64() < end) {}
}
"""


# Each of these takes a GPU's index, or None for the CPU. It returns a function that puts a NumPy
# array there, and one that brings a tensor back, after checking its kind and its place.


def torch_arrays(index):
    import torch

    own = torch.device("cpu") if index is None else torch.device("cuda", index)
    if index is not None:
        torch.cuda.set_device(own)

    def download(tensor):
        assert tensor.device == own
        return tensor.cpu().numpy()

    return (lambda a: torch.tensor(a, device=own)), download


def tensorflow_arrays(index):
    import tensorflow as tf

    if index is not None:
        tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[index], "GPU")
    own = "CPU:0" if index is None else "GPU:0"

    def upload(array):
        with tf.device(own):
            return tf.identity(array)

    def download(tensor):
        assert own in tensor.backing_device
        return np.array(tensor.numpy())

    return upload, download


def jax_arrays(index):
    import jax

    own = jax.local_devices(backend="cpu" if index is None else "gpu")[index or 0]

    def download(array):
        assert array.devices() == {own}
        return np.array(array)

    return (lambda a: jax.device_put(a, own)), download


def cupy_arrays(index):
    if index is None:
        return np.array, np.ndarray.copy
    import cupy

    cupy.cuda.Device(index).use()

    def download(array):
        assert isinstance(array, cupy.ndarray)
        assert array.device.id == index
        return array.get()

    return cupy.array, download


FRAMEWORKS = {
    "torch": torch_arrays,
    "tensorflow": tensorflow_arrays,
    "jax": jax_arrays,
    "cupy": cupy_arrays,
}


def require(framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"{framework} is not installed")


def gpu_job(machine, framework, size, shared=False):
    def has_cuda(_):
        module = __import__(framework)
        if framework == "jax":
            return module.default_backend() == "gpu"
        if framework == "tensorflow":
            return bool(module.config.list_physical_devices("GPU"))
        return module.cuda.is_available()

    require(framework)
    job = machine.new_job(size, shared)
    if not all(job.run(has_cuda, connect=False)):
        pytest.skip(f"no CUDA build of {framework} is installed")
    return job


def check_results(comm, framework, index):
    upload, download = FRAMEWORKS[framework](index)
    rank, size = comm.rank, comm.size
    for shape, dtype in [((), "float32"), ((0, 3), "float32"), (9, "int8"), (9, "float16")]:
        inputs = samples(size, shape, dtype)
        assert_same(download(comm.allreduce(upload(inputs[rank]))), reduced(inputs))

    inputs = samples(size, (70_001, 3), "float32")
    x, shares = upload(inputs[rank]), [np.array_split(each, size)[rank] for each in inputs]
    # The framework computes the input just before the call, and with the result just after it.
    assert_same(download(comm.allreduce(x + 1) * 2), (reduced(inputs) + size) * 2)
    assert_same(download(comm.allreduce(x[::2], "max")), reduced(inputs, "max")[::2])
    assert_same(download(comm.iallgather(x).wait(60)), np.concatenate(inputs))
    assert_same(download(comm.reduce_scatter(x)), reduced(shares))
    assert_same(download(comm.alltoall(x)), np.concatenate(shares))
    # Off the root, commlib can make a tensor only of the frameworks that it knows by name.
    assert_same(download(comm.scatter(None if rank and framework != "cupy" else x)), shares[0])
    assert_same(download(x), inputs[rank])
    assert_same(download(comm.broadcast(x)), inputs[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "shared"), [(1, False), (3, False), (2, True)])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_results_are_the_frameworks_own_and_stay_on_the_device(
    real_machine, framework, size, shared
):
    job = gpu_job(real_machine, framework, size, shared)
    indices = job.devices
    job.run(lambda comm: check_results(comm, framework, indices[comm.rank]))
    assert ("share a GPU" in job.stderr(size - 1)) == shared


@pytest.mark.thorough
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_same_checks_hold_on_the_cpu(new_job, framework):
    require("numpy" if framework == "cupy" else framework)
    new_job(3).run(lambda comm: check_results(comm, framework, None))


def test_ranks_start_with_preallocation_off(new_job):
    """JAX reads this when it first looks for a GPU, and would take most of one that they share."""
    found = new_job(1).run(lambda _: os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"], connect=False)
    assert found == ["false"]


# Each of these returns a new stream's context, a function that keeps it busy, and its test for
# being idle.


def torch_stream():
    import torch

    stream = torch.cuda.Stream()
    return torch.cuda.stream(stream), torch.cuda._sleep, stream.query


def cupy_stream():
    import cupy

    stream, spin = cupy.cuda.Stream(non_blocking=True), cupy.RawKernel(SPIN, "spin")
    return stream, (lambda cycles: spin((1,), (1,), (np.int64(cycles),))), (lambda: stream.done)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_a_call_follows_the_current_stream_and_does_not_wait_for_it(real_machine, framework, size):
    job = gpu_job(real_machine, framework, size)
    indices = job.devices

    @job.run
    def _(comm):
        upload, download = FRAMEWORKS[framework](indices[comm.rank])
        context, keep_busy, is_idle = torch_stream() if framework == "torch" else cupy_stream()
        with context:
            x = upload(np.zeros(1 << 20, "float32"))
            # The first pass connects NCCL and loads the kernels, which may wait for the GPU.
            for value, cycles in [(1, 0), (2, BUSY_CYCLES)]:
                keep_busy(cycles)
                x += 1
                total = comm.allreduce(x) + 1
                assert not (cycles and is_idle())
                assert_same(download(total), np.full(1 << 20, value * size + 1, "float32"))


class Exported:
    def __init__(self, tensor):
        self._capsule = tensors.adopt(tensor, "x", False).source

    def __dlpack__(self):
        return self._capsule


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_each_result_of_an_immutable_framework_has_memory_of_its_own(new_job, framework):
    """On the CPU, which allocates in the same way: a shared constant would be overwritten."""
    require(framework)

    @new_job(1).run
    def _(comm):
        module = __import__(framework)
        if framework == "jax":
            device = devices.JaxDevice(module.devices("cpu")[0])
        else:
            device = devices.TensorFlowDevice("CPU:0")
        for shape in ((), (1,), (3, 2)):
            results = [device.empty(shape, "float32") for _ in range(3)]
            # As the core does, write through DLPack behind the framework's back.
            for value, each in enumerate(results):
                comm.allreduce(np.full(shape, value, "float32"), out=Exported(each))
            for value, each in enumerate(results):
                assert_same(np.array(each), np.full(shape, value, "float32"))
