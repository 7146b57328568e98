"""Collectives that NCCL carries over our network plugin, between ranks that it takes for hosts."""

import os
import re
import signal
import socket
from contextlib import suppress

import gpu_arrays as gpu
import numpy as np
import pytest
from capture import Capture
from harness import assert_same, reduced, samples

import commlib

PORTS = range(21000, 21008)
MARKER = b"a gradient that nobody else may read"


@pytest.fixture
def network(private_network):
    """For a test that needs encryption, which loopback goes without."""
    if private_network.problem:
        pytest.skip(private_network.problem)
    return private_network


@pytest.fixture
def new_hosts(machine, private_network):
    return lambda size=2, **variables: machine.new_hosts(size, private_network, **variables)


def init(rank, **settings):
    return commlib.init(host_id=f"host{rank}", transport="auto", log_level="info", **settings)


def check_sum(comm, count=300_000):
    inputs = samples(comm.size, count, "float32", count)
    assert_same(comm.allreduce(gpu.array(inputs[comm.rank])).numpy(), reduced(inputs))


def connections_to(ports):
    """Return this process's sockets that it has connected to one of `ports`."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as copy:
                    if copy.family == socket.AF_INET and copy.getpeername()[1] in ports:
                        found.append(int(name))
    return found


@pytest.mark.parametrize(("size", "streams"), [(2, 1), (3, 4)])
def test_collectives_and_messages_take_the_plugin(
    new_hosts, machine, private_network, size, streams
):
    job = new_hosts(size)

    def run(rank):
        with init(rank, streams=streams) as comm:
            for count in (1, 1000, 70_001, 3_000_000):
                check_sum(comm, count)
            inputs = samples(size, size * 100_003, "int32")
            shares = [np.split(each, size)[rank] for each in inputs]
            x = gpu.array(inputs[rank])
            assert_same(comm.alltoall(x).numpy(), np.concatenate(shares))
            assert_same(comm.allgather(x).numpy(), np.concatenate(inputs))
            sending = comm.isend(x, (rank + 1) % size)
            got = comm.recv(gpu.empty(inputs[0].shape, "int32"), src=(rank - 1) % size)
            assert_same(got.numpy(), inputs[rank - 1])
            sending.wait()
            check_sum(comm, 1)

    job.run(run, connect=False)
    assert "between hosts over commlib's network plugin, encrypted" in job.stderr(0)
    if "TEST_CUDA_DOUBLE" not in machine.variables:  # NCCL's own account
        how = "in clear" if private_network.problem else "encrypted"
        assert "Using network commlib" in job.stderr(0)
        assert f"is {how}; streams: {streams}" in job.stderr(0)
        assert "via NET/Socket" not in job.stderr(0)


@pytest.mark.parametrize("encryption", ["auto", "off"])
def test_a_capture_shows_a_tensor_only_with_encryption_off(new_hosts, network, encryption):
    job = new_hosts(NCCL_NET="commlib") if encryption == "off" else new_hosts()
    tensor = np.frombuffer(MARKER * 100_000, "uint8")

    def run(rank):
        with init(rank, encryption=encryption) as comm:
            got = comm.broadcast(gpu.array(tensor * (rank == 0)), root=0)
            assert_same(got.numpy(), tensor)
            check_sum(comm, 1)

    with Capture(network) as capture:
        job.run(run, connect=False)
    assert capture.bytes_between(network, network) > tensor.nbytes
    assert bool(capture.shows(MARKER)) == (encryption == "off")
    assert "host memory" not in job.stderr(1)


def test_injected_bytes_end_in_an_error_that_names_the_link(new_hosts, network):
    def run(rank):
        with init(rank, ports=PORTS) as comm:
            check_sum(comm)
            check_sum(comm, 1)
            # The ranks' own listeners have the first ports of the range.
            to_plugin = connections_to(PORTS[2:])
            assert to_plugin
            for descriptor in to_plugin * (rank == 0):
                os.write(descriptor, b"\x17\x03\x03\x00\x20" + bytes(32))
            comm.barrier()
            link = r"NCCL's connection from rank 0 \(.*\) to rank 1 \(.*\) carried bytes that were"
            x = gpu.full(1)
            with pytest.raises(commlib.CommError, match=link if rank else "rank 1 failed"):  # noqa: PT012
                comm.allreduce(x, out=x)
                gpu.synchronize()
                comm.barrier()
            # It is marked, unless the call failed before it was queued, or was complete here.
            assert np.isnan(x.numpy()).all() or np.unique(x.numpy()).tolist() in ([1], [2])

    new_hosts().run(run, connect=False)


def test_the_survivors_of_a_killed_rank_shrink_and_go_on(new_hosts):
    def run(rank):
        comm = init(rank, streams=2)
        check_sum(comm)
        x = gpu.full(1, 3_000_000)
        with pytest.raises(commlib.PeerLostError):  # noqa: PT012
            for step in range(1000):
                comm.allreduce(x)
                if rank == 2 and step == 3:
                    os.kill(os.getpid(), signal.SIGKILL)
            gpu.synchronize()
            comm.barrier()
        with comm.shrink() as rest:
            check_sum(rest)
            check_sum(rest, 1)

    job = new_hosts(3)
    job.start(run, connect=False)
    job.results([0, 1])


def test_a_job_that_starts_on_one_host_can_grow(new_hosts):
    def run(rank):
        with commlib.init(host_id="one", transport="auto") as comm, comm.split(rank) as alone:
            check_sum(alone)
        # NCCL has looked for its plugin by now, and has dropped it with its last communicator.
        for streams in (1, 3):
            with init(rank, streams=streams) as comm:
                check_sum(comm)
                check_sum(comm, 1)

    job = new_hosts()
    job.run(run, connect=False)
    assert job.stderr(0).count("over commlib's network plugin") == 2


def test_nccl_never_falls_back_to_its_own_sockets(new_hosts):
    def run(rank):
        with commlib.init(transport="auto", encryption="off") as comm, comm.split(rank) as alone:
            check_sum(alone)  # NCCL finds no plugin, and never looks again.
        with init(rank) as comm, pytest.raises(commlib.CommError) as error:
            check_sum(comm)
        os.environ["NCCL_NET"] = "Socket"
        with init(rank) as comm:
            check_sum(comm)
            check_sum(comm, 1)
        return str(error.value)

    job = new_hosts()
    # A rank that is late hears of the other's failure first.
    advice = r"NCCL has no network 'commlib'.*call commlib.init\(\) before.*NCCL_NET=Socket"
    assert any(re.search(advice, message) for message in job.run(run, connect=False))
    assert "its network 'Socket', which commlib does not encrypt" in job.stderr(0)


def test_hosts_with_different_networks_go_through_host_memory(new_hosts):
    def run(rank):
        if rank:
            os.environ["NCCL_NET"] = "IB"
        with init(rank) as comm:
            x = gpu.full(rank)
            comm.recv(x, src=0) if rank else comm.send(x, 1)
            gpu.assert_full(x, 0)
            check_sum(comm)

    job = new_hosts()
    job.run(run, connect=False)
    assert "ranks 0 and 1 have different networks for NCCL" in job.stderr(1)
