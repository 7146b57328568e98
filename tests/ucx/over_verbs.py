"""Tests for a machine whose one RDMA port is Soft-RoCE's. test_rdma.py runs them in its guest."""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from harness import assert_same, assert_works, sample, wait_until
from ucx.scenarios import every_collective, kill_in_mid_call

from commlib import _core

COUNT = 300_000
# The most that a packet holds, on a link with Ethernet's usual frames.
PACKET = 1024


def ports():
    return json.loads(_core.check_plugin("ucx")[0])


def traffic():
    """Return the packets that the RDMA port has sent and received, and the bytes of all TCP."""
    time.sleep(0.05)  # The kernel keeps the port's figures for 10 ms.
    port = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters")
    files = [port / "sent_pkts", port / "rcvd_pkts", Path("/sys/class/net/lo/statistics/tx_bytes")]
    return np.array([int(path.read_text()) for path in files])


def assert_over_rdma(job, **settings):
    before = traffic()
    job.run(lambda comm: [every_collective(comm, n) for n in (0, 1, 1000, COUNT)], **settings)
    sent, received, tcp_bytes = traffic() - before
    # Rank 1 is alone on its host. It gets this much in the allgather, and sends it in allreduce
    # and the ring of sends.
    least = 2 * (2 * 4 * COUNT)
    print(f"{sent} packets sent, {received} received; {tcp_bytes} bytes of TCP")
    assert min(sent, received) > least / PACKET
    assert tcp_bytes < least / 20
    assert [job.stderr(rank) for rank in range(job.size)] == [""] * job.size


def test_the_port_is_listed_as_the_kernel_has_it():
    kernel = Path("/sys/class/infiniband/rxe0/ports/1")
    gbps = float((kernel / "rate").read_text().split()[0])
    port = {"device": "rxe0", "port": 1, "state": "active", "link": "Ethernet", "gbps": gbps}
    assert ports()["ports"] == [port | {"numa_node": -1, "subnet": None}]
    assert ports()["chosen"] == "rxe0:1"


def test_auto_takes_rdma_between_hosts(new_job):
    job = new_job(3, "shm+ucx")
    assert job.run(lambda comm: comm.transport) == ["shm+ucx", "ucx", "shm+ucx"]
    assert_over_rdma(job)

    @job.run
    def _(comm):
        with comm.split(0, key=-comm.rank) as group:
            assert_works(group)


def test_ucx_by_name_prefers_rdma_to_tcp(new_job):
    job = new_job(3, "shm+ucx")
    assert job.run(lambda comm: comm.transport, transport="ucx") == ["ucx"] * 3
    assert_over_rdma(job, transport="ucx")


def test_one_host_stays_off_the_port(new_job):
    before = traffic()
    new_job(2, "ucx").run(lambda comm: every_collective(comm, COUNT))
    assert (traffic() - before)[:2].tolist() == [0, 0]


def test_a_killed_rank_is_named_long_before_the_port_gives_up(new_job):
    # A queue pair tries seven times, a second or more each.
    seconds = kill_in_mid_call(new_job(3, "shm+ucx"), 1)
    print(f"named after {seconds:.2f} s")
    assert seconds < 4


def test_sends_outlive_their_sender(new_job):
    @new_job(2, "shm+ucx").run
    def _(comm):
        messages = sample((20, 2000), "float32")
        if comm.rank == 0:
            for x in messages:
                comm.send(x, 1)
            return comm.close()
        time.sleep(3)
        assert_same(np.array([comm.recv(np.empty_like(x), 0) for x in messages]), messages)


def test_a_forked_child_can_read_registered_memory(new_job):
    @new_job(2, "shm+ucx").run
    def _(comm):
        x = np.ones(COUNT, np.int32)
        comm.allreduce(x, out=x)
        if (child := os.fork()) == 0:
            os._exit(int((x != 2).any()))
        assert (comm.allreduce(x, out=x) == 4).all()
        assert os.waitpid(child, 0)[1] == 0


@pytest.fixture
def port_on_another_network():
    """A second port of the same kind and rate, with only a link-local address of its own."""

    def run(*commands):
        for command in commands:
            subprocess.run(command.split(), check=True, timeout=30)

    run("ip link add dummy1 up type dummy", "rdma link add rxe1 type rxe netdev dummy1")
    wait_until(lambda: [port["state"] for port in ports()["ports"]] == ["active"] * 2)
    yield
    run("rdma link delete rxe1", "ip link delete dummy1")


@pytest.mark.usefixtures("port_on_another_network")
def test_equal_ports_that_cannot_reach_each_other(new_job):
    assert len({port["gbps"] for port in ports()["ports"]}) == 1
    for transport, expected in [("auto", ["shm+ucx", "ucx", "shm+ucx"]), ("ucx", ["ucx"] * 3)]:
        job = new_job(3, "shm+ucx")

        def body(comm):
            every_collective(comm, COUNT)
            return comm.transport

        before = traffic()
        assert job.run(body, transport=transport) == expected
        assert (traffic() - before)[0] > 4 * COUNT / PACKET
        print(job.stderr(0))
        assert job.stderr(0).count("using RDMA on Ethernet port rxe0:1, which is not the") == 1


@pytest.fixture
def port_down():
    def set_link(state, seen):
        subprocess.run(["ip", "link", "set", "dummy0", state], check=True, timeout=30)
        wait_until(lambda: ports()["ports"][0]["state"] == seen)

    set_link("down", "down")
    yield
    set_link("up", "active")


def test_a_port_that_is_down_is_named_once(new_job, port_down):
    assert ports()["chosen"] is None
    job = new_job(2, "shm+ucx")
    assert job.run(lambda comm: comm.transport) == ["tcp"] * 2
    job.run(assert_works)
    assert (job.stderr(0) + job.stderr(1)).count("rxe0:1 is down") == 1
