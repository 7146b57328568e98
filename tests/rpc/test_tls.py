"""Encrypted channels. Their sockets lie in a network namespace, since loopback is clear."""

import errno
import os
import queue
import select
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from spawning import DEADLINE

from commlib._rpc import Message, Server, tls
from commlib._rpc.channel import poll
from commlib._rpc.handshake import Handshake
from commlib._util.deadline import Deadline
from commlib.errors import CommError
from tools import cluster

MAKE_SOCKETS = """
import socket, sys
listener = socket.create_server((sys.argv[1], 0))
ends = [socket.create_connection(listener.getsockname()), listener.accept()[0]]
socket.send_fds(socket.socket(fileno=0), [b"!"], [end.fileno() for end in ends])
"""


class Numbered(Message):
    number: int
    data: bytes = b""


@pytest.fixture(scope="module")
def host():
    if problem := cluster.problem():
        pytest.skip(problem)
    with cluster.Cluster(1) as made:
        yield made.hosts[0]


@pytest.fixture
def pair(host):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = host.command(sys.executable, "-IS", "-c", MAKE_SOCKETS, host.address)
        subprocess.run(command, stdin=theirs, check=True, timeout=DEADLINE)
        ends = [socket.socket(fileno=each) for each in socket.recv_fds(ours, 1, 2)[1]]
    sides = [Handshake(end, b"key", is_server=end is ends[1]) for end in ends]
    channels, deadline = [None, None], Deadline(DEADLINE)
    while None in channels:
        assert not deadline.expired
        channels = [done or side.advance() for done, side in zip(channels, sides, strict=True)]
    with ExitStack() as stack:
        yield [stack.enter_context(closing(channel)) for channel in channels]


def intercept(sender, receiver, message):
    """Return the bytes of a message, which the receiver's channel does not get."""
    sender.send(message)
    assert poll({receiver.reader: select.POLLIN}, DEADLINE)
    return receiver.socket.recv(4096)


def test_large_messages_from_several_threads_arrive_whole_and_in_order(pair):
    sender, receiver = pair
    blocks = [os.urandom(1 << 20) for _ in range(3)]
    with closing(Server()) as server, ThreadPoolExecutor(3) as pool:
        server.attach(sender)
        for block in blocks:
            pool.submit(lambda block=block: [sender.send(Numbered(n, block)) for n in range(8)])
        received = [receiver.expect(Numbered, Deadline(DEADLINE)) for _ in range(24)]
    for block in blocks:
        assert [each.number for each in received if each.data == block] == [*range(8)]


def test_a_server_handles_all_that_was_read_ahead(pair):
    for number in range(500):
        pair[0].send(Numbered(number))
    assert pair[1].expect(Numbered, Deadline(DEADLINE)).number == 0
    numbers = queue.SimpleQueue()
    with closing(Server(lambda _, message: numbers.put(message.number))) as server:
        server.attach(pair[1])
        assert [numbers.get(timeout=DEADLINE) for _ in range(499)] == [*range(1, 500)]


def test_what_a_peer_sent_is_read_before_its_end_is_reported(pair):
    pair[0].send(Numbered(1))
    pair[0].close()
    assert pair[1].expect(Numbered, Deadline(DEADLINE)) == Numbered(1)
    for channel in pair:
        with pytest.raises(ConnectionError, match="was closed"):
            channel.expect(Numbered, Deadline(DEADLINE))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_reuse_its_parents_nonces_or_take_its_input(pair):
    pair[1].send(Numbered(1))
    assert poll({pair[0].reader: select.POLLIN}, DEADLINE)
    if not (child := os.fork()):
        try:
            pair[0].send(Numbered(2))
            pair[0].receive()
        except OSError as error:
            os._exit(error.errno)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == errno.ENOTCONN
    pair[0].send(Numbered(3))
    assert [each.expect(Numbered, Deadline(DEADLINE)).number for each in pair] == [1, 3]


DAMAGES = {
    "altered": lambda record: record[:9] + bytes([record[9] ^ 1]) + record[10:],
    "replayed": lambda record: record * 2,
    "injected": lambda record: b"\x17\x03\x03\x00\x20" + bytes(32) + record,
    "cut": lambda record: record[:-1],
    "dropped": lambda record: b"",
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_an_error_that_names_the_link_at_both_ends(pair, host, damage, monkeypatch):
    monkeypatch.setattr(tls, "_SECONDS_UNTIL_PADDING", 0.05)
    sender, receiver = pair
    record = intercept(sender, receiver, Numbered(7, b"a marker"))
    assert b"a marker" not in record
    sender.socket.sendall(DAMAGES[damage](record))
    ended, received = queue.SimpleQueue(), []
    link = rf"altered, replayed or injected on the link between .*\({host.address}:\d+\) and 10\."
    with closing(Server(on_close=ended.put)) as server:
        server.attach(sender)
        with pytest.raises(CommError, match=link):
            received += iter(lambda: receiver.expect(Numbered, Deadline(DEADLINE)), None)
        assert isinstance(ended.get(timeout=DEADLINE).error, tls.Corrupted)
    assert received in ([], [Numbered(7, b"a marker")] * (damage == "replayed"))


def test_padding_is_not_seen(pair, monkeypatch):
    monkeypatch.setattr(tls, "_SECONDS_UNTIL_PADDING", 0.01)
    for number in range(3):
        pair[0].send(Numbered(number))
        while pair[0].flush_at < time.monotonic() + DEADLINE:
            pair[0].wait(0.01)
        assert pair[1].expect(Numbered, Deadline(DEADLINE)) == Numbered(number)
