"""What a job shows to the rest of its host, and what it needs from it."""

import ipaddress
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
from harness import assert_same, assert_works, reduced, sample, samples
from seccomp_filter import REFUSE, forbid_tracing


def open_files():
    names = []
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            names.append((int(descriptor), os.readlink(f"/proc/self/fd/{descriptor}")))
    return names


def listeners(comm):
    """Return the family and address of each socket on which this process listens."""
    found = []
    for descriptor, name in open_files():
        if name.startswith("socket:"):
            with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as own:
                if own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.append((own.family, own.getsockname()))
    return found


def is_local(family, address):
    if family == socket.AF_UNIX:
        # An abstract name, which leaves no file behind.
        return isinstance(address, bytes) and address.startswith(b"\0")
    return ipaddress.ip_address(address[0]).is_loopback


def work(comm):
    inputs = samples(comm.size, 2_000_000, "int32")
    x = inputs[comm.rank]
    assert_same(comm.allreduce(x), reduced(inputs))
    assert_same(comm.allgather(x), np.concatenate(inputs))
    sending = comm.isend(x, (comm.rank + 1) % comm.size)
    assert_same(comm.recv(np.empty_like(x), (comm.rank - 1) % comm.size), inputs[comm.rank - 1])
    sending.wait()
    shared = comm.empty(x.shape, x.dtype)
    shared[:] = x
    assert_same(comm.allreduce(shared, out=shared), reduced(inputs))
    with comm.split(0) as group:
        assert_works(group)


def test_a_job_on_one_host_listens_on_no_outside_address(new_job, transport):
    for found in new_job(3, transport).run(listeners):
        assert found
        assert all(is_local(*listener) for listener in found), found


def test_unauthenticated_clients_are_dropped_and_the_job_goes_on(new_job, transport):
    job = new_job(3, transport)
    targets = [listener for found in job.run(listeners) for listener in found]
    assert targets
    with ExitStack() as connections:

        def connect(family, address):
            assert is_local(family, address)
            stranger = connections.enter_context(socket.socket(family))
            stranger.settimeout(30)
            stranger.connect(address)
            return stranger

        for target in targets:
            connect(*target).close()
            for _ in range(20):
                connect(*target)
            connect(*target).sendall(b"GET / HTTP/1.1\r\n\r\n")
            for junk in (bytes(4096), b"\xff" * 4096, sample(4096, "uint8").tobytes()):
                stranger = connect(*target)
                stranger.sendall(junk)
                with suppress(ConnectionResetError):
                    assert stranger.recv(1) == b""
        job.run(work)


def test_two_jobs_share_a_host(new_job, transport):
    jobs = [new_job(size, transport) for size in (2, 3)]
    for job in jobs:
        job.start(work)
    assert [len(job.results()) for job in jobs] == [2, 3]


def test_shared_memory_has_no_file(new_job):
    @new_job(2).run
    def _(comm):
        shared = comm.empty(2**27, np.int8)
        shared[:] = 1
        assert comm.allreduce(shared, out=shared).min() == 2
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        writable = [line[5] for line in lines if line[1] == "rw-s" and len(line) > 5]
        # /dev/zero is how the kernel shows anonymous shared memory.
        assert {name.partition(":")[0] for name in writable} - {"/dev/zero"} == {"/memfd"}
        assert not [name for _, name in open_files() if name.startswith("/dev/shm/")]
        comm.barrier()


@pytest.mark.parametrize("confined", [[0, 1], [1]], ids=["all ranks", "one rank"])
def test_ptrace_may_be_forbidden(new_job, confined):
    job = new_job(2)
    forbid_tracing(job, confined, REFUSE)
    job.run(work)


def test_all_ranks_may_share_one_core(new_job, transport):
    core = min(os.sched_getaffinity(0))
    job = new_job(4, transport)
    job.run(lambda _: os.sched_setaffinity(0, {core}), connect=False)
    totals = job.run(lambda comm: sum(comm.allreduce(step) for step in range(2000)))
    assert totals == [4 * sum(range(2000))] * 4
    job.run(work)
