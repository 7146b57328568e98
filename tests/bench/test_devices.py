"""`--host-time` and `--share-gpus`."""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from commlib.bench.worker.collectives.benchmarks import BENCHMARKS, Role
from commlib.bench.worker.collectives.devices import Arrays
from commlib.bench.worker.collectives.libraries.base import Library
from commlib.bench.worker.collectives.timing import TimingLoop
from commlib.cli import main


class SlowDevice(Arrays):
    """A call takes the host one second, and the device ten more, on a clock of its own."""

    is_asynchronous = True

    def __init__(self):
        self.now = self.queued = self.most_queued = 0

    def call(self):
        self.now += 1
        self.queued += 1
        self.most_queued = max(self.most_queued, self.queued)

    def synchronize(self):
        self.now, self.queued = self.now + 10 * self.queued, 0


@pytest.mark.parametrize(("host_time", "seconds"), [(False, 11), (True, 1)])
def test_host_time_leaves_out_the_devices(monkeypatch, host_time, seconds):
    device = SlowDevice()
    monkeypatch.setattr(time, "perf_counter", lambda: device.now)
    library = SimpleNamespace(
        calls={"broadcast": "call()", "barrier": "pass"},
        names={"call": device.call},
        empty=lambda *shape: Library.empty(None, *shape),
        argument=lambda tensor, _: tensor,
    )
    loop = TimingLoop(library, device, BENCHMARKS["broadcast"], Role(0, 1), 8, "float32", host_time)
    assert [loop.batch(4), loop.batch(4), *loop.singles(5)] == [seconds] * 7
    assert device.most_queued == 4


def test_host_time_gives_no_bandwidth(capsys):
    quick = ["--sizes=1KiB", "--rounds=1", "--iterations=2", "--timeout=120", "--json=-"]
    assert main(["bench", "allgather", "--host-time", *quick]) == 0
    (figures,) = json.loads(capsys.readouterr().out)["contenders"][0]["sizes"]
    assert figures["seconds"] > 0
    assert figures["algorithm_bandwidth"] is figures["bus_bandwidth"] is None


def test_processes_that_share_a_gpu_are_different_hosts_on_loopback():
    code = "from commlib.bench.worker.sharing import *; share_gpu(); os.execlp('env', 'env')"
    env = os.environ | {"NCCL_HOSTID": "same", "NCCL_SOCKET_IFNAME": "eth0"}
    first, second = (
        set(subprocess.check_output([sys.executable, "-c", code], env=env, text=True).splitlines())
        for _ in range(2)
    )
    assert [line.partition("=")[0] for line in first - second] == ["NCCL_HOSTID"]
    assert {"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"} <= first


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("allreduce", "--share-gpus needs --device cuda"),
        ("train", "--share-gpus needs --device cuda"),
        ("allreduce --device cuda -H localhost:2", "does not go with hosts"),
        ("train -H localhost:2", "--share-gpus does not go with -H"),
    ],
)
def test_where_gpus_cannot_be_shared(args, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *args.split(), "--share-gpus"])
    assert message in capsys.readouterr().err
