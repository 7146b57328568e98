"""Ranks with GPUs. Each test runs on the double and, marked `gpu`, on real devices."""

import ctypes
import functools
import os
import shutil
import subprocess
import sys
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import gpus
import harness
import pytest

HERE = Path(__file__).parent
sys.path.append(str(HERE))

# Each worker of xdist keeps jobs of its own, and each rank holds about 1 GB of a GPU.
MOST_KEPT = 2 if "PYTEST_XDIST_WORKER" in os.environ else None


def pytest_collection_modifyitems(items):
    # Whichever test comes first pays for the double's build.
    for item in items:
        if item.path.parent == HERE and not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def double(tmp_path_factory):
    """The variables under which a new process finds the double's plugin beside its libcommlib."""
    folder = tmp_path_factory.mktemp("double")
    generator = ["-G", "Ninja"] if shutil.which("ninja") else []
    maps = Path("/proc/self/maps").read_text().splitlines()
    core = next(line[line.index("/") :] for line in maps if "/libcommlib.so" in line)
    core = shutil.copy(core, folder)
    options = [*generator, f"-DCORE_LIBRARY={core}"]
    subprocess.run(["cmake", *options, "-S", HERE / "double", "-B", folder], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return {"LD_PRELOAD": core, "TEST_CUDA_DOUBLE": str(folder / "libdouble.so")}


@pytest.fixture(scope="session")
def real_devices():
    """How many GPUs the installed plugin can use."""
    gpus.require_gpu()
    import gpu_arrays

    return gpu_arrays.device_count()


@functools.cache
def fork_server(variables):
    """Start one with these variables. The harness's own has the installed libcommlib already."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(harness.PRELOADED)
    with mock.patch.dict(os.environ, variables):
        server.ensure_running()
    return server


class Machine:
    """Starts jobs whose ranks use NCCL, or with `shared` take one device and go through the host.

    With fewer devices than ranks, or with `one_device`, NCCL runs between ranks that share one.
    """

    def __init__(self, variables, devices, folders):
        self.variables, self.devices, self._folders = variables, devices, folders
        self._jobs, self._kept = [], {}
        self._forks = fork_server(tuple(variables.items()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def new_job(self, size, shared=False, transport="shm", one_device=False, hosts=None):
        """Return a job, whose `devices` has the index of each rank's device."""
        with mock.patch.object(
            forkserver, "connect_to_new_process", self._forks.connect_to_new_process
        ):
            job = harness.Job(size, self._folders.mktemp("ranks"), transport, hosts)
        self._jobs.append(job)
        devices = 1 if one_device else self.devices

        def choose_device(rank):
            import gpu_arrays

            index = 0 if shared else gpus.take_gpu(rank, size, devices)
            gpu_arrays.use_device(index)
            return index

        job.devices = job.run(choose_device, connect=False)
        return job

    def new_hosts(self, size, network, **variables):
        """Return a job whose ranks share a device, and which NCCL takes for one host each.

        They are in the `PrivateNetwork`, or on loopback if it has a problem. The real NCCL logs to
        their `stderr`.
        """
        job = self.new_job(size, shared=True, hosts=None if network.problem else [network] * size)
        address = None if network.problem else network.address

        def prepare(rank):
            if address:  # Ranks of one namespace would choose 127.0.0.1.
                from commlib.rendezvous import routes

                routes.loopback = lambda _settings: address
            for name in [name for name in os.environ if name.startswith("NCCL_")]:
                del os.environ[name]
            os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")
            os.environ.update(NCCL_IB_DISABLE="1", NCCL_MNNVL_ENABLE="0", NCCL_CONF_FILE=os.devnull)
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", **variables)
            os.dup2(2, 1)
            libc = ctypes.CDLL(None)
            libc.setbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None)

        job.run(prepare, connect=False)
        return job

    def kept_job(self, *how):
        """Return a job that later tests use again. The arguments are those of `new_job`."""
        job = self._kept.pop(how, None)
        if MOST_KEPT and len(self._kept) >= MOST_KEPT and "TEST_CUDA_DOUBLE" not in self.variables:
            self._kept.pop(next(iter(self._kept))).stop()
        self._kept[how] = self.new_job(*how) if job is None or job.stopped else job
        return self._kept[how]

    def on_ranks(self, *how):
        """Like the fixture of that name, with the arguments of `new_job`."""
        return self.kept_job(*how).run

    def stop(self, kept_too=True):
        for job in self._jobs:
            if kept_too or job not in self._kept.values():
                job.stop()


@pytest.fixture(scope="package", params=["double", pytest.param("gpu", marks=pytest.mark.gpu)])
def _machine(request, tmp_path_factory):
    if request.param == "double":
        machine = Machine(request.getfixturevalue("double"), 8, tmp_path_factory)
    else:
        machine = Machine({}, request.getfixturevalue("real_devices"), tmp_path_factory)
    with machine:
        yield machine


@pytest.fixture
def machine(_machine):
    yield _machine
    _machine.stop(kept_too=False)


@pytest.fixture(scope="session")
def private_network():
    from private_network import PrivateNetwork

    with PrivateNetwork() as network:
        yield network


@pytest.fixture
def real_machine(real_devices, tmp_path_factory):
    with Machine({}, real_devices, tmp_path_factory) as machine:
        yield machine


@pytest.fixture
def double_machine(double, tmp_path_factory):
    """For a test that turns the double's knobs."""
    with Machine(double, 8, tmp_path_factory) as machine:
        yield machine


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("cpu", marks=pytest.mark.thorough),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def torch_ranks(request, tmp_path_factory):
    """Ranks that train with PyTorch on real GPUs, and with the same code on CPUs."""
    if request.param == "cuda":
        gpus.require_torch_gpu()
    from torch_jobs import TorchRanks

    ranks = TorchRanks(request.param, tmp_path_factory)
    yield ranks
    ranks.stop()


WAYS = {
    "nccl-1": (1, False, "shm"),
    "nccl-2": (2, False, "shm"),
    "nccl-3": (3, False, "shm"),
    "nccl-3-two-hosts": (3, False, "mixed"),
    "nccl-4": (4, False, "shm"),
    "staged-2": (2, True, "shm"),
    "staged-3-two-hosts": (3, True, "mixed"),
}


@pytest.fixture(params=[pytest.param(way, marks=pytest.mark.xdist_group(way)) for way in WAYS])
def on_gpus(request, machine):
    """`@on_gpus` runs a function of `comm`, in each way that CUDA tensors can travel."""
    how = WAYS[request.param]
    # The double has devices enough. This way takes one of them, as on a host with one GPU.
    if request.param == "nccl-4" and "TEST_CUDA_DOUBLE" in machine.variables:
        how += (True,)
    return machine.on_ranks(*how)
