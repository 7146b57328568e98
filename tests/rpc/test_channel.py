"""Messages over sockets and pipes."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from spawning import DEADLINE

from commlib._rpc import Channel, Message, ProtocolError
from commlib._rpc.channel import VERSION
from commlib._rpc.message import HEADER, MAX_SIZE, encode
from commlib._util.deadline import Deadline

fuzz = settings(deadline=None, derandomize=True, database=None)


class Chunk(Message):
    number: int
    data: bytes = b""


class Other(Message):
    pass


@pytest.fixture(params=["socket", "pipes"])
def pair(request):
    if request.param == "socket":
        ends = socket.socketpair()
    else:
        (a, b), (c, d) = os.pipe(), os.pipe()
        ends = (a, d), (c, b)
    with closing(Channel(ends[0])) as first, closing(Channel(ends[1])) as second:
        yield first, second


@fuzz
@given(st.lists(st.builds(Chunk, st.integers(), st.binary())), st.binary(), st.integers(1, 9))
def test_messages_arrive_whole_after_a_banner_however_the_stream_is_cut(sent, banner, step):
    ours, theirs = socket.socketpair()
    stream = banner + b"\ncomm\ncommlib%c" % VERSION + b"".join(map(encode, sent))
    received = []
    with theirs, closing(Channel(ours)) as channel:
        channel.awaits_greeting = True
        for start in range(0, len(stream), step):
            theirs.sendall(stream[start : start + step])
            received += iter(channel.receive, None)
    assert received == sent


def test_a_greeting_of_another_version_is_an_error(pair):
    pair[0].write(b"\ncommlib\xff")
    pair[1].awaits_greeting = True
    with pytest.raises(ProtocolError, match="another version"):
        pair[1].receive()


def test_a_message_at_the_limit_is_awaited(pair):
    pair[0].write(HEADER.pack(1, MAX_SIZE - 1))
    assert pair[1].receive() is None


def test_a_stream_is_produced_only_as_it_is_read(pair):
    made = []
    pair[0].send_each(made.append(n) or Chunk(n, bytes(1 << 20)) for n in range(20))
    pair[0].send(Other())
    assert len(made) < 10
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pair[0].drain, Deadline(DEADLINE))
        assert [pair[1].expect(Chunk, Deadline(DEADLINE)).number for _ in range(20)] == [*range(20)]
        assert pair[1].expect(Other, Deadline(DEADLINE)) == Other()


def test_what_a_peer_sent_is_read_before_its_end_is_reported(pair):
    pair[0].send(Chunk(1))
    pair[0].close()
    pair[1].send(Chunk(2))
    assert pair[1].receive() == Chunk(1)
    with pytest.raises(ConnectionError):
        pair[1].receive()


def test_expect_ends_at_its_deadline_and_refuses_another_kind(pair):
    with pytest.raises(TimeoutError):
        pair[1].expect(Chunk, Deadline(0.01))
    pair[0].send(Other())
    with pytest.raises(ProtocolError, match="expected Chunk, not Other"):
        pair[1].expect(Chunk, Deadline(DEADLINE))


def test_an_error_of_a_source_of_messages_is_not_taken_for_the_peers_end(tmp_path):
    with closing(Channel(os.pipe())) as channel, pytest.raises(FileNotFoundError):
        channel.send_each(map(os.stat, [tmp_path / "absent"]))
