"""One real Ray cluster for all of these tests, on hosts in network namespaces.

Even with its usage statistics off, Ray asks for cloud metadata. Here there is no route for that.
"""

import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import DEADLINE, Job
from spawning import eventually

from tools import cluster

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or each node starts a process for each of its CPUs, needed or not.
    "RAY_enable_worker_prestart": "0",
    # A busy machine must not look like a dead node, or like a worker that never came.
    "RAY_health_check_timeout_ms": "60000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_raylet_start_wait_time_s": "120",
    "RAY_memory_monitor_refresh_ms": "0",
    # A node that refuses the check is dead, which tests should not wait long to hear.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "300",
}


class RayCluster:
    """Each node has 2 CPUs. host0 is the head, with GPUs 0 and 1, and host1 has GPUs 5 and 7.

    host2 is for a test to add, and to take away again.
    """

    def __init__(self, network, stack, folders):
        self.network = network
        self.hosts = hosts = network.hosts
        self.address = f"{hosts[0].address}:6379"
        # Ray's sockets are in here, and their paths must be short.
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))
        stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        stack.callback(self._stop)
        self._folders, self._driver = folders, None
        head = ["--head", "--include-dashboard=false", f"--temp-dir={self.folder}"]
        self.add_node(hosts[0], "0,1", *head)
        self.add_node(hosts[1], "5,7")

    def add_node(self, host, gpus, *flags):
        words = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats"]
        words += flags or [f"--address={self.address}"]
        words += [f"--node-ip-address={host.address}", "--object-store-memory=80000000"]
        words += ["--num-cpus=2", "--num-gpus=2", f"--plasma-directory={self.folder}"]
        env = os.environ | QUIET | {"CUDA_VISIBLE_DEVICES": gpus, "RAY_TMPDIR": str(self.folder)}
        # Not a pipe, which the daemons would hold open.
        with open(self.folder / f"{host.name}.log", "w+") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            done = subprocess.run(host.command(*words), env=env, timeout=DEADLINE, **streams)
            log.seek(0)
            assert done.returncode == 0, log.read()

    @property
    def driver(self):
        """A process on the head that is connected to the cluster."""
        if self._driver is None or self._driver.stopped:
            address, own, folder = self.address, self.hosts[0].address, str(self.folder)

            def connect(_):
                os.environ.update(QUIET, RAY_TMPDIR=folder)
                import ray

                ray.init(address, _node_ip_address=own)

            self._driver = Job(1, self._folders.mktemp("driver"), hosts=self.hosts[:1])
            self._driver.run(connect, connect=False)
        return self._driver

    def workers(self):
        """Return the process ids of commlib's actors."""
        found = []
        for pid in (pid for host in self.hosts for pid in host.processes()):
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"ray::Commlib"):
                    found.append(pid)
        return found

    def remove_node(self, host):
        """Kill all that runs there."""

        def is_empty():
            inside = host.processes()
            for pid in inside:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not inside

        eventually(is_empty)

    def _stop(self):
        if self._driver is not None:
            self._driver.stop()
        for host in self.hosts:
            self.remove_node(host)


@pytest.fixture(scope="package")
def ray_cluster(tmp_path_factory):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    if problem := cluster.problem():
        pytest.skip(problem)
    with contextlib.ExitStack() as stack:
        yield RayCluster(stack.enter_context(cluster.Cluster(3)), stack, tmp_path_factory)


@pytest.fixture
def on_driver(ray_cluster):
    """`@on_driver` runs a function in the driver. It must leave the cluster as it found it."""

    def all_is_free(_):
        import ray

        def holds():
            groups = ray.util.placement_group_table().values()
            free = ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]
            return free and all(group["state"] == "REMOVED" for group in groups)

        eventually(holds, 60)

    yield lambda fn: ray_cluster.driver.run(fn, connect=False)[0]
    ray_cluster.driver.run(all_is_free, connect=False)
    eventually(lambda: not ray_cluster.workers(), 60)
