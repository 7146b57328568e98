"""Receives from `commlib.ANY`."""

import os
import signal
import time

import numpy as np
import pytest
from harness import assert_same, assert_works, sample, wait_until

from commlib import ANY, CommTimeoutError, MismatchError, PeerLostError, StillPendingError

TRANSPORTS = ["shm", "tcp", "ucx"]


def receive(comm, out, tag=0):
    request = comm.irecv(out, ANY, tag)
    return request.wait(), request.src


@pytest.mark.parametrize("count", [0, 1, 2048, 2049, 300_000])
def test_each_senders_messages_come_in_order(on_ranks, count):
    # More than fit into a sender's window.
    number = 80 if count < 10_000 else 3

    @on_ranks(4)
    def _(comm):
        sends = [comm.isend(sample(count, "i4", comm.rank, i), 0, 5) for i in range(number)]
        if comm.rank == 0:
            taken = [0] * comm.size
            for _ in range(number * comm.size):
                out, src = receive(comm, np.empty(count, "i4"), 5)
                assert_same(out, sample(count, "i4", src, taken[src]))
                taken[src] += 1
            assert taken == [number] * comm.size
        assert [(send.wait(), send.src) for send in sends] == [(None, None)] * number
        assert_works(comm)


def test_it_waits_beside_collectives_and_other_tags(on_ranks):
    @on_ranks(3)
    def _(comm):
        if comm.rank == 0:
            request = comm.irecv(np.zeros(1), ANY, tag=1)
        elif comm.rank == 1:
            comm.send(np.full(1, 7.0), 0, tag=2)
        assert_works(comm)
        if comm.rank == 0:
            assert comm.recv(np.zeros(1), ANY, tag=2) == 7
            with pytest.raises(StillPendingError) as raised:
                request.wait(0.01)
            assert (list(raised.value.ranks), request.src) == ([1, 2], None)
        comm.barrier()
        if comm.rank == 2:
            comm.send(np.full(1, 8.0), 0, tag=1)
        elif comm.rank == 0:
            assert (request.wait(), request.src) == (8, 2)


def test_a_message_goes_to_the_earliest_receive_that_can_take_it(on_ranks):
    sources = [1, ANY, 1, ANY, ANY, 1]

    @on_ranks(3)
    def _(comm):
        if comm.rank == 0:
            requests = [comm.irecv(np.zeros((), int), src) for src in sources]
        comm.barrier()
        if comm.rank == 1:
            for number in range(len(sources)):
                comm.send(np.array(number), 0)
        elif comm.rank == 0:
            assert [(each.wait(), each.src) for each in requests] == [(n, 1) for n in range(6)]


def test_senders_take_turns(on_ranks):
    @on_ranks(4)
    def _(comm):
        if comm.rank:
            for tag in [0] * 10 + [1]:
                comm.send(np.zeros(1), 0, tag)
            return
        for src in (1, 2, 3):
            comm.recv(np.zeros(1), src, tag=1)  # so the others have arrived
        order = [receive(comm, np.zeros(1))[1] for _ in range(30)]
        assert (sorted(order[:3]), order) == ([1, 2, 3], order[:3] * 10)


def test_a_message_that_does_not_fit_names_its_sender(on_ranks):
    @on_ranks(3)
    def _(comm):
        if comm.rank == 2:
            comm.send(np.zeros(3), 0)
        elif comm.rank == 0:
            request = comm.irecv(np.zeros(2), ANY)
            with pytest.raises(MismatchError, match="rank 2 sent 3 elements"):
                request.wait()
            assert request.src == 2
        assert_works(comm)


def test_no_number_means_any_and_a_send_needs_a_rank(on_ranks):
    @on_ranks(2)
    def _(comm):
        for src in (-1, -(2**31)):
            with pytest.raises(ValueError, match="src"):
                comm.recv(np.zeros(1), src)
        with pytest.raises(TypeError, match="dst must be an integer"):
            comm.send(np.zeros(1), ANY)


@pytest.mark.parametrize("over", TRANSPORTS)
def test_it_raises_when_a_rank_dies(new_job, over):
    def run(comm):
        request = comm.irecv(np.zeros(1), ANY)
        comm.barrier()
        if comm.rank == 2:
            for src in (0, 1):
                comm.recv(np.zeros(1), src, tag=1)
            os.kill(os.getpid(), signal.SIGKILL)
        comm.send(np.zeros(1), 2, tag=1)
        with pytest.raises(PeerLostError, match=r"rank 2 died.*src=ANY"):
            request.wait()

    job = new_job(3, over)
    job.start(run)
    job.results([0, 1])


@pytest.mark.parametrize("over", TRANSPORTS)
def test_it_takes_what_was_sent_and_raises_once_all_have_left(new_job, over, tmp_path):
    @new_job(3, over).run
    def _(comm):
        if comm.rank == 2:
            wait_until((tmp_path / "first").exists)
        if comm.rank:
            comm.send(np.zeros(1), 0)
            return comm.close()
        assert receive(comm, np.zeros(1))[1] == 1
        request = comm.irecv(np.zeros(1), ANY)
        with pytest.raises(StillPendingError):
            request.wait(1)
        (tmp_path / "first").touch()
        assert (request.wait(), request.src) == (0, 2)
        with pytest.raises(PeerLostError, match="exited or closed") as raised:
            receive(comm, np.zeros(1))
        assert list(raised.value.ranks) == [1, 2]


@pytest.mark.parametrize("over", TRANSPORTS)
def test_it_takes_what_ranks_sent_before_they_died(new_job, over):
    def send(comm):
        comm.barrier()
        for number in range(3 if comm.rank else 0):
            comm.send(np.array(number), 0)

    def take(comm):
        time.sleep(0.5)  # Any other call would now fail at its start.
        taken = [receive(comm, np.zeros((), int)) for _ in range(6)]
        assert sorted(taken) == [(number, src) for number in range(3) for src in (1, 2)]
        with pytest.raises(PeerLostError, match="ranks 1-2 died"):
            receive(comm, np.zeros((), int))

    job = new_job(3, over)
    job.run(send)
    for rank in (1, 2):
        os.kill(job.pid(rank), signal.SIGKILL)
    job.start(take, [0])
    job.results([0])


def test_it_times_out(new_job):
    def run(comm):
        if comm.rank == 0:
            comm._set_timeout(0.1)
            with pytest.raises(CommTimeoutError, match=r"waiting for ranks 1-2 in recv\(src=ANY"):
                comm.recv(np.zeros(1), ANY)

    new_job(3).run(run)
