"""Which network NCCL gets between hosts, from the site's settings and the host's devices."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gpu_arrays as gpu
import pytest

import commlib

ASK = """import sys
from commlib.communicator import nccl
print(*nccl.network(sys.argv[1]))
print("libnccl-net" in open("/proc/self/maps").read())"""

# It renames itself as it starts, as some do. It has no connections, so it serves one host.
SITE_PLUGIN = """#include <stdlib.h>
struct table { const char* name; int (*init)(void*); int (*devices)(int*); };
extern struct table ncclNetPlugin_v6;
static int init(void* log) { ncclNetPlugin_v6.name = "Started"; return 0; }
static int devices(int* count) { *count = atoi(getenv("SITE_DEVICES")); return 0; }
struct table ncclNetPlugin_v6 = {"Site", init, devices};
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with a site's plugin, and a library that stands in for that of RDMA."""
    folder = tmp_path_factory.mktemp("site")
    plugin = folder / "plugin/libnccl-net.so"
    plugin.parent.mkdir()
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-xc", "-", "-o", plugin]
    subprocess.run(command, input=SITE_PLUGIN, text=True, check=True)
    shutil.copy(plugin, folder / "libibverbs.so.1")
    return folder


@pytest.fixture
def ask(double, new_cluster, tmp_path):
    """Returns the answer on a host with these files, and no other RDMA devices or NCCL settings."""
    (host,) = new_cluster(1).hosts

    def ask(files=(), encryption="auto", **variables):
        script = "mount -t tmpfs none /sys/class && mount -t tmpfs none /dev"
        host.run("sh", "-c", script)
        for path, text in dict(files).items():
            host.run("sh", "-c", 'mkdir -p "${1%/*}" && cat >"$1"', "sh", path, stdin=text)
        env = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
        env |= double | {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")} | variables
        command = host.command(sys.executable, "-c", ASK, encryption)
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        answer, has_loaded_a_plugin = done.stdout.splitlines()
        assert has_loaded_a_plugin == "False"
        return answer

    return ask


OURS = "True commlib's network plugin, encrypted"


def test_the_plugin_is_used_unless_the_site_has_chosen(ask, site, tmp_path):
    assert ask().startswith(OURS)
    assert ask(encryption="off").startswith("False the network that it chooses itself, in clear")
    assert ask(NCCL_NET="Socket").startswith("False its network 'Socket'")
    assert ask(NCCL_NET_PLUGIN="ofi").startswith("False the site's plugin 'ofi'")
    with_plugin = {"LD_LIBRARY_PATH": str(site / "plugin")}
    assert ask(**with_plugin).startswith("False the site's plugin 'libnccl-net.so'")
    assert ask(**with_plugin, NCCL_NET="commlib").startswith(OURS)
    (tmp_path / "nccl.conf").write_text("#NCCL_NET=IB\nNCCL_NET_GDR_LEVEL=1\nNCCL_NET=FasTrak\n")
    assert ask().startswith("False its network 'FasTrak'")
    assert ask(NCCL_NET="commlib").startswith(OURS)


def test_rdma_is_used_only_where_nccl_can_use_it(ask, site):
    port, device = "/sys/class/infiniband/mlx5_0/ports/1", "/dev/infiniband/uverbs0"
    files = {
        "/sys/class/infiniband_verbs/uverbs0/ibdev": "mlx5_0\n",
        f"{port}/state": "4: ACTIVE\n",
        f"{port}/link_layer": "InfiniBand\n",
        device: "",
    }
    verbs = {"LD_LIBRARY_PATH": str(site)}
    assert ask(files, **verbs).startswith("False RDMA")
    assert ask(files, **verbs, NCCL_IB_DISABLE="1").startswith(OURS)
    assert ask(files | {f"{port}/state": "1: DOWN\n"}, **verbs).startswith(OURS)
    assert ask(files | {f"{port}/link_layer": "Unknown\n"}, **verbs).startswith(OURS)
    del files[device]
    assert ask(files, **verbs).startswith(OURS)


@pytest.mark.parametrize("devices", [0, 1])
def test_a_sites_plugin_is_used_or_its_failure_is_an_error(double_machine, site, devices):
    def run(rank):
        plugin = str(site / "plugin/libnccl-net.so")
        os.environ.update(NCCL_NET_PLUGIN=plugin, SITE_DEVICES=str(devices))
        with commlib.init() as comm:
            assert os.environ["NCCL_NET_PLUGIN_REF_COUNT"] == "1"
            try:
                return comm.allreduce(gpu.full(1, 1)).numpy().tolist()
            except commlib.CommError as error:
                return str(error)

    results = double_machine.new_job(2, transport="mixed").run(run, connect=False)
    if devices:
        assert results == [[2], [2]]
    else:
        words = "no network 'Site' or 'Started' or 'IB'.*set NCCL_NET=commlib"
        assert re.search(words, "\n".join(results))


def test_a_child_inherits_nothing_that_names_the_plugin(double_machine):
    def run(comm):
        assert "commlib-nccl-net" in Path("/proc/self/maps").read_text()
        assert not [name for name in os.environ if name.startswith("NCCL_NET")]

    double_machine.new_job(2, transport="mixed").run(run)
