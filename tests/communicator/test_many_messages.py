"""Very many messages under way at once: each takes constant time, and little memory."""

import os
import time

import numpy as np
import pytest
from harness import assert_same, assert_works

from commlib import ANY, CommTimeoutError, PeerLostError

TRANSPORTS = ["shm", "tcp", "ucx"]
COUNT = 100_000
# Seconds of the processor's time, which other load does not change. COUNT messages need one or two,
# and would need hundreds if each searched through the others.
LINEAR = 20


def resident():
    with open("/proc/self/statm", encoding="ascii") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def ordered(order, seed):
    if order == "shuffled":
        return np.random.default_rng(seed).permutation(COUNT).tolist()
    return list(range(COUNT))[:: -1 if order == "reversed" else 1]


def exchange(comm, first, tags, posting, waiting, src=0):
    """Move COUNT numbers from rank 0 to rank 1, and return the most bytes that each one took."""
    values = np.arange(COUNT) if comm.rank == 0 else np.full(COUNT, -1)
    arrays = [values[i : i + 1] for i in range(COUNT)]
    posts, waits = ordered(posting if comm.rank else "forward", 1), ordered(waiting, comm.rank)
    requests = [None] * COUNT
    comm.barrier()
    memory, started = resident(), time.process_time()

    goes_first = comm.rank == (first == "receives")
    if not goes_first:
        comm.barrier()
    for i in posts:
        if comm.rank == 0:
            requests[i] = comm.isend(arrays[i], 1, tags[i])
        else:
            requests[i] = comm.irecv(arrays[i], src, tags[i])
    if goes_first:
        comm.barrier()
    most = resident()
    for i in waits:
        requests[i].wait()

    assert time.process_time() - started < LINEAR
    most = max(most, resident())
    assert_same(values, np.arange(COUNT))
    assert comm.rank == 0 or {request.src for request in requests} == {0}
    return (most - memory) / COUNT


@pytest.mark.parametrize("first", ["receives", "sends"])
@pytest.mark.parametrize(
    ("stride", "posting", "waiting", "wildcard"),
    [
        (1, "reversed", "forward", False),
        (1 << 14, "shuffled", "shuffled", False),
        (0, "forward", "reversed", False),
        (1, "reversed", "shuffled", True),
        (0, "forward", "reversed", True),
    ],
)
def test_they_take_linear_time(on_ranks, first, stride, posting, waiting, wildcard):
    @on_ranks(2)
    def _(comm):
        tags = [stride * i for i in range(COUNT)]
        exchange(comm, first, tags, posting, waiting, ANY if wildcard else 0)
        assert_works(comm)


@pytest.mark.parametrize("first", ["receives", "sends"])
@pytest.mark.parametrize("wildcard", [False, True])
def test_each_holds_under_a_kilobyte(new_job, transport, first, wildcard):
    def measure(comm):
        tags = list(range(COUNT))
        return exchange(comm, first, tags, "reversed", "forward", ANY if wildcard else 0)

    # New processes, which have no freed memory to use again.
    assert max(new_job(2, transport).run(measure)) < 1000


def test_a_receive_times_out_among_many(new_job, transport):
    def wait_in_vain(comm):
        if comm.rank == 0:
            out = np.zeros(1)
            requests = [comm.irecv(out, 1, tag) for tag in range(COUNT)]
            for request in (requests[-1], requests[0]):
                with pytest.raises(CommTimeoutError, match=r"recv\(src=1, tag=0\)"):
                    request.wait()

    new_job(2, transport).run(wait_in_vain, timeout=2)


def test_all_of_many_fail_when_their_peer_dies(new_job, transport):
    def lose_the_sender(comm):
        out = np.zeros(1)
        sources = [ANY, 1] * (COUNT // 2) if comm.rank == 0 else []
        requests = [comm.irecv(out, src, tag) for tag, src in enumerate(sources)]
        comm.barrier()
        if comm.rank == 1:
            comm.recv(out, 0)
            os._exit(1)
        comm.send(out, 1)
        for request in requests[::-1000]:
            with pytest.raises(PeerLostError):
                request.wait()
        assert all(request.done() for request in requests)

    job = new_job(2, transport)
    job.start(lose_the_sender)
    job.results([0])
