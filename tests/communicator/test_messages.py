"""`send` and `recv`."""

import numpy as np
import pytest
from harness import assert_same, assert_works, sample, wait_until

from commlib import MismatchError

COUNTS = [0, 1, 2048, 2049, 300_000]


def test_messages_with_one_tag_arrive_in_order(on_ranks):
    @on_ranks(2)
    def _(comm):
        messages = [sample(count, "float32", i) for i, count in enumerate(COUNTS * 4)]
        if comm.rank == 0:
            for request in [comm.isend(x, 1) for x in messages]:
                request.wait()
        else:
            for x in messages:
                assert_same(comm.recv(np.empty_like(x), 0), x)


@pytest.mark.parametrize("count", COUNTS)
def test_tags_are_received_in_any_order(on_ranks, count):
    tags = [0, 1, 77, 2**31 - 1]

    @on_ranks(3)
    def _(comm):
        if comm.rank:
            for request in [comm.isend(sample(count, "i4", comm.rank, t), 0, t) for t in tags]:
                request.wait()
            return
        for tag in reversed(tags):
            for src in (2, 1):
                out = comm.recv(np.empty(count, "i4"), src, tag=tag)
                assert_same(out, sample(count, "i4", src, tag))


def test_sends_of_up_to_8_kib_are_buffered(on_ranks, tmp_path):
    @on_ranks(2)
    def _(comm):
        x, peer = sample(8192, "uint8", comm.rank), 1 - comm.rank
        comm.send(x, peer)
        x[:] = 0
        (tmp_path / str(comm.rank)).touch()
        wait_until((tmp_path / str(peer)).exists)
        assert_same(comm.recv(x, peer), sample(8192, "uint8", peer))


def test_a_flood_of_small_messages_arrives_whole(on_ranks):
    @on_ranks(2)
    def _(comm):
        messages = sample((3000, 512), "int64")
        if comm.rank == 0:
            for x in messages:
                comm.send(x, 1)
        else:
            assert_same(np.array([comm.recv(np.empty_like(x), 0) for x in messages]), messages)


def test_old_data_in_a_ring_is_never_taken_for_a_message(new_job):
    def ping_pong(comm):
        # A record starts with the position of its end, and the ring's second lap ends at 1 MiB.
        # The size of these does not divide the ring, so later ones start within old data.
        x = np.full(490, 1 << 20)
        for _ in range(300):
            if comm.rank == 0:
                comm.send(x, 1)
            assert_same(comm.recv(np.zeros_like(x), 1 - comm.rank), x)
            if comm.rank == 1:
                comm.send(x, 0)

    new_job(2).run(ping_pong)


def test_a_request_holds_a_buffer_until_it_has_been_waited_for(on_ranks):
    @on_ranks(2)
    def _(comm):
        out = bytearray(4)
        request = comm.irecv(out, 1 - comm.rank)
        with pytest.raises(BufferError):
            out.append(0)
        comm.send(bytes([comm.rank] * 4), 1 - comm.rank)
        assert request.wait() is out
        out.append(9)
        assert list(out) == [1 - comm.rank] * 4 + [9]


@pytest.mark.parametrize("size", [1, 2])
def test_sending_to_oneself(on_ranks, size):
    @on_ranks(size)
    def _(comm):
        small, large = sample(10, "int8"), sample(1_000_000, "int8")
        comm.send(small, comm.rank)
        assert_same(comm.recv(np.empty_like(small), comm.rank), small)
        receiving = comm.irecv(np.empty_like(large), comm.rank)
        comm.send(large, comm.rank)
        assert_same(receiving.wait(), large)


@pytest.mark.parametrize("count", COUNTS)
def test_messages_do_not_mix_with_collectives(on_ranks, count):
    @on_ranks(3)
    def _(comm):
        src, dst = (comm.rank - 1) % 3, (comm.rank + 1) % 3
        sending = comm.isend(sample(count, "int32", comm.rank), dst)
        receiving = comm.irecv(np.empty(count, "int32"), dst, tag=1)
        assert_works(comm)
        assert_same(comm.recv(np.empty(count, "int32"), src), sample(count, "int32", src))
        comm.send(sample(count, "int32", comm.rank), src, tag=1)
        assert_same(receiving.wait(), sample(count, "int32", dst))
        sending.wait()


def test_only_the_element_count_must_match_not_the_shape(on_ranks):
    @on_ranks(2)
    def _(comm):
        x = sample((4, 6), "float64")
        if comm.rank == 0:
            comm.send(x, 1)
        else:
            assert_same(comm.recv(np.empty((8, 3)), 0), x.reshape(8, 3))


@pytest.mark.parametrize("count", [4, 300_000])
@pytest.mark.parametrize(("extra", "dtype"), [(1, "float32"), (-1, "float32"), (0, "int32")])
def test_a_wrong_recv_fails_alone_and_drops_the_message(on_ranks, count, extra, dtype):
    @on_ranks(2)
    def _(comm):
        first, second = sample((2, count), "float32")
        if comm.rank == 0:
            comm.send(first, 1)
            comm.send(second, 1)
        else:
            out = np.zeros(count + extra, dtype)
            with pytest.raises(MismatchError, match="float32"):
                comm.recv(out, 0)
            assert not out.any()
            assert_same(comm.recv(np.empty_like(second), 0), second)
        assert_works(comm)


def test_bad_arguments_fail_alone(on_ranks):
    @on_ranks(2)
    def _(comm):
        x = np.zeros(3)
        mistakes = [
            (ValueError, "dst", lambda: comm.send(x, 2)),
            (ValueError, "dst", lambda: comm.isend(x, -1)),
            (ValueError, "src", lambda: comm.recv(x, 2)),
            (ValueError, "tag", lambda: comm.send(x, 1, -1)),
            (ValueError, "tag", lambda: comm.irecv(x, 1, 2**32)),
            (TypeError, "x", lambda: comm.send([1], 1)),
            (TypeError, "out", lambda: comm.recv(1.0, 1)),
            (ValueError, "out", lambda: comm.recv(np.broadcast_to(x, 3), 1)),
        ]
        for error, named, mistake in mistakes if comm.rank == 0 else []:
            with pytest.raises(error, match=rf"\b{named}\b"):
                mistake()
        assert_works(comm)


@pytest.mark.parametrize("count", [4, 300_000])
def test_a_message_outlives_its_senders_communicator(new_job, transport, tmp_path, count):
    @new_job(2, transport).run
    def _(comm):
        x = sample(count, "int32")
        if comm.rank == 0:
            comm.send(x, 1)
            comm.close()
        else:
            assert_same(comm.recv(np.empty_like(x), 0), x)


@pytest.mark.parametrize("count", [3, 5000, 300_001])
def test_an_expected_message_arrives_or_is_dropped_whole(on_ranks, count):
    @on_ranks(2)
    def _(comm):
        x = np.arange(2 * count)[::2]
        if comm.rank == 0:
            for request in [comm._isend_expected(x + n, 1) for n in range(3)]:
                request.wait()
        else:
            first, wrong, last = (comm.irecv(np.empty(count + n, int), 0) for n in (0, 1, 0))
            assert_same(first.wait(), x.copy())
            with pytest.raises(MismatchError, match="dropped"):
                wrong.wait()
            assert_same(last.wait(), x + 2)
