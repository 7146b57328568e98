"""`init_process_group` after `destroy_process_group`, with no barrier between them."""

import logging
import os
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from harness import wait_until
from spawning import COMMLIB, free_port

import commlib

torch = pytest.importorskip("torch")
dist = torch.distributed

PROGRAM = """
import os, sys, torch, torch.distributed as dist, commlib.torch_distributed

def work(rank):
    for life in range(10):
        dist.init_process_group("commlib", rank=rank, world_size=2)
        dist.all_reduce(x := torch.tensor(life + rank), group=dist.new_group())
        assert x == 2 * life + 1
        dist.destroy_process_group()
    print("done", flush=True)

if __name__ == "__main__":
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]))
    else:
        torch.multiprocessing.spawn(work, nprocs=2)
"""


def resources():
    mappings = Path("/proc/self/maps").read_text().count("memfd:")
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), mappings


def is_listening(port):
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return True
    return False


@pytest.fixture
def with_no_group(on_two, tmp_path):
    """Runs a function on two ranks that have no default group, and gives them one afterwards."""

    def run(fn):
        def work(rank):
            dist.destroy_process_group()
            fn(rank)
            dist.init_process_group("commlib", f"file://{tmp_path}/last", rank=rank, world_size=2)

        on_two(work)

    return run


def start(url, rank):
    dist.init_process_group("commlib", url, rank=rank, world_size=2)
    dist.all_reduce(x := torch.tensor(rank + 1), group=dist.new_group(), async_op=True).wait()
    assert x == 3


@pytest.mark.parametrize("method", ["env", "tcp", "file", "store"])
def test_starting_many_times_leaves_nothing_behind(with_no_group, tmp_path, method):
    port = free_port()
    url = f"tcp://127.0.0.1:{port}" if method == "tcp" else None

    @with_no_group
    def _(rank):
        os.environ["MASTER_PORT"] = str(port)
        store = dist.TCPStore("127.0.0.1", port, 2, rank == 0) if method == "store" else None
        if method != "file" and store is None:
            # PyTorch keeps a descriptor or two from its first server.
            start(url, rank)
            dist.destroy_process_group()
        before = resources()
        for life in range(12):
            time.sleep(0.02 * (rank == life % 3))
            # PyTorch needs a new file each time, since the last rank to leave a store deletes it.
            address = f"file://{tmp_path}/store{life}" if method == "file" else url
            dist.init_process_group("commlib", address, rank=rank, world_size=2, store=store)
            dist.all_reduce(x := torch.tensor(life + rank), group=dist.new_group())
            assert x == 2 * life + 1
            time.sleep(0.02 * (rank == life // 3 % 3))
            dist.destroy_process_group()
        wait_until(lambda: store or not is_listening(port))
        wait_until(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))


def test_a_rank_that_waited_at_the_old_server_finds_the_new_one(with_no_group, tmp_path):
    port, log = free_port(), tmp_path / "log"

    @with_no_group
    def _(rank):
        url = f"tcp://127.0.0.1:{port}"
        start(url, rank)
        if rank == 0:
            # A store that holds the program's keys is not used again.
            dist.group.WORLD.get_group_store().set("old", "value")
            wait_until(lambda: log.exists() and "in init for rank 0" in log.read_text())
        dist.destroy_process_group()
        handler = logging.FileHandler(log)
        logging.getLogger("commlib").addHandler(handler)
        with mock.patch.dict(os.environ, COMMLIB_STALL_WARNING="0.01"):
            start(url, rank)
        logging.getLogger("commlib").removeHandler(handler)
        handler.close()
        assert not dist.group.WORLD.get_group_store().check(["old"])
        dist.barrier()
        dist.destroy_process_group()


def test_commlib_can_take_the_port_straight_afterwards(with_no_group):
    port = free_port()

    @with_no_group
    def _(rank):
        os.environ["MASTER_PORT"] = str(port)
        start("env://", rank)
        dist.destroy_process_group()
        with commlib.init() as comm:
            assert comm.allreduce(rank + 1) == 3


@pytest.mark.thorough
@pytest.mark.parametrize("launcher", ["commlib run", "torchrun", "mp.spawn"])
def test_starting_again_under_each_launcher(spawn, launcher):
    (spawn.folder / "program.py").write_text(PROGRAM)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = {
        "commlib run": [*COMMLIB, "run", "-n", "2", sys.executable],
        "torchrun": [*torchrun, "--master-addr=127.0.0.1", f"--master-port={spawn.port}"],
        "mp.spawn": [sys.executable],
    }[launcher]
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": spawn.port}
    process = spawn.start([*command, "program.py"], master if launcher == "mp.spawn" else None)
    try:
        assert process.wait(170) == 0, process.err
    finally:
        process.terminate()  # Were it killed, its ranks would stay.
    assert process.out.count("done") == 2
