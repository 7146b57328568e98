"""The server and the handshake, with connections that misbehave."""

import os
import queue
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from spawning import DEADLINE, eventually, until_dropped

from commlib._rpc import Channel, Endpoint, Message, Server, dial, handshake
from commlib._rpc.client import ParallelDial, Target
from commlib._rpc.handshake import NAME_SIZE, NamedKey
from commlib._rpc.message import HEADER, MAX_SIZE, encode
from commlib._rpc.server import MAX_PENDING
from commlib._util.deadline import Deadline
from commlib.errors import CommError

KEY = b"key"
ALERT_SIZE = 7

fuzz = settings(deadline=None, derandomize=True, database=None)
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


class Echo(Message):
    data: bytes


ECHO = encode(Echo(b"hello"))


@contextmanager
def serving(key=KEY, on_message=Channel.send):
    listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    with closing(Server(on_message)) as server:
        server.listen(listener, key)
        yield Endpoint(*listener.getsockname())


@pytest.fixture
def server():
    with serving() as endpoint:
        yield endpoint


def say_and_listen(connection, data):
    connection.settimeout(DEADLINE)
    with suppress(OSError):  # It may have been dropped already.
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
    return until_dropped(connection)


def assert_serves(endpoint):
    with closing(dial(endpoint, KEY)) as channel:
        channel.send(Echo(b"hello"))
        assert channel.expect(Echo, Deadline(DEADLINE)) == Echo(b"hello")


def recorded_hello():
    """Return the first bytes of a client that has the key."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(DEADLINE)
        target = Target(Endpoint(*listener.getsockname()), KEY)
        with closing(ParallelDial([target])) as dials, listener.accept()[0] as connection:
            while not select.select([connection], [], [], 0)[0]:
                dials.advance(0.01)
            return connection.recv(4096)


def test_a_private_unix_socket_needs_no_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with closing(Server(Channel.send)) as server, socket.socket(socket.AF_UNIX) as client:
        server.listen(socket.create_server("socket", family=socket.AF_UNIX), None)
        client.connect("socket")
        assert say_and_listen(client, ECHO) == ECHO


def test_a_recorded_hello_does_not_work_again(server):
    with socket.create_connection(server) as outsider:
        heard = say_and_listen(outsider, recorded_hello() + ECHO)
    assert len(heard) > ALERT_SIZE, "the server did not take it for a hello"
    assert b"hello" not in heard


def test_each_client_may_have_a_key_of_its_own():
    known, asked = {"a": b"key of a"}, []

    def look_up(name):
        asked.append(name)
        if name == "stranger":
            raise ConnectionError
        return known.get(name)

    with serving(look_up) as server, ThreadPoolExecutor(1) as pool:
        late = pool.submit(dial, server, NamedKey(b"key of b", name="b"))
        eventually(lambda: "b" in asked)
        dial(server, NamedKey(b"key of a", name="a")).close()
        known["b"] = b"key of b"
        late.result(DEADLINE).close()
        with pytest.raises(CommError, match="wrong secret"):
            dial(server, NamedKey(b"key of a", name="b"))
        with socket.create_connection(server) as outsider:
            assert say_and_listen(outsider, b"stranger".ljust(NAME_SIZE, b"\0")) == b""


def test_silent_connections_do_not_crowd_out_clients(server):
    with ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(server)) for _ in range(MAX_PENDING + 10)
        ]
        assert_serves(server)
        assert until_dropped(silent[0]) == b""


def test_a_silent_connection_is_dropped_in_time(server, monkeypatch):
    monkeypatch.setattr(handshake, "TIME_LIMIT", 0.1)
    with socket.create_connection(server) as silent:
        assert until_dropped(silent) == b""


def test_a_client_checks_the_server_too():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(DEADLINE)
        attempt = pool.submit(dial, Endpoint(*listener.getsockname()), KEY)
        with listener.accept()[0] as connection:
            connection.sendall(b"SSH-2.0-OpenSSH_9.2\r\n")
            with pytest.raises(CommError, match="another program"):
                attempt.result(DEADLINE)


# Nothing, and the start of a TLS record of the handshake.
openings = st.sampled_from([b"", b"\x16\x03\x03", b"\x16\x03\x03\x00\x08\x01\x00\x00\x04"])


@fuzz
@given(openings, st.binary(), st.binary())
def test_an_outsider_gets_at_most_an_alert(opening, noise, then):
    with serving() as server, socket.create_connection(server) as outsider:
        assert len(say_and_listen(outsider, opening + noise + ECHO * 3 + then)) <= ALERT_SIZE
        assert_serves(server)


@fuzz
@given(openings, st.binary(max_size=100) | st.binary(min_size=64))
def test_a_client_accepts_nothing_that_an_impostor_says(opening, noise):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(DEADLINE)
        target = Target(Endpoint(*listener.getsockname()), KEY)
        with closing(ParallelDial([target])) as dials, listener.accept()[0] as impostor:
            impostor.sendall(opening + noise)
            impostor.shutdown(socket.SHUT_WR)
            while not dials.over:
                dials.advance(0.1)
            assert isinstance(dials.failed[target], ConnectionError)


def test_one_pending_connection_past_the_limit_drops_the_oldest_at_once(monkeypatch):
    monkeypatch.setattr(handshake, "TIME_LIMIT", 100 * DEADLINE)
    with serving() as server, ExitStack() as stack:
        pending = []
        for _ in range(MAX_PENDING + 1):
            pending.append(stack.enter_context(socket.create_connection(server, DEADLINE)))
        assert until_dropped(pending[0]) == b""
        pending[1].setblocking(False)
        with pytest.raises(BlockingIOError):
            pending[1].recv(1)


def test_of_several_endpoints_the_one_that_proves_the_secret_is_used(server):
    with ExitStack() as stack:
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        other_job = stack.enter_context(serving(b"another job"))
        decoys = [Endpoint(*silent.getsockname()), other_job, Endpoint(*closed.getsockname())]
        with closing(dial([*decoys, server], KEY)) as channel:
            assert channel.socket.getpeername() == server
        with pytest.raises(CommError, match=f"wrong secret.*{decoys[2]}: Connection refused"):
            dial(decoys[1:], KEY)


def test_a_message_past_the_limit_is_refused_at_its_header(server):
    with closing(dial(server, KEY)) as channel:
        channel.write(HEADER.pack(1, MAX_SIZE))
        assert until_dropped(channel.socket) == b""
    assert_serves(server)


def test_a_handler_that_raises_costs_one_connection_and_is_logged(caplog):
    def on_message(channel, message):
        channel.send(Echo(message.data.decode().encode()))

    with serving(on_message=on_message) as server:
        with closing(dial(server, KEY)) as channel:
            assert say_and_listen(channel.socket, encode(Echo(b"\xff"))) == b""
        assert_serves(server)
    assert caplog.records[0].exc_info[0] is UnicodeDecodeError


def test_a_call_or_an_on_close_that_raises_is_logged_and_the_server_goes_on(caplog):
    listener = socket.create_server(("127.0.0.1", 0))
    endpoint = Endpoint(*listener.getsockname())
    with closing(Server(Channel.send, lambda channel: {}[channel])) as server:
        server.listen(listener, KEY)
        server.call(lambda: 1 / 0)
        for _ in range(2):
            assert_serves(endpoint)
    assert [record.exc_info[0] for record in caplog.records[:2]] == [ZeroDivisionError, KeyError]


def test_pipes_are_served_and_a_backlog_from_another_thread_is_delivered():
    (from_peer, to_server), (from_server, to_peer) = os.pipe(), os.pipe()
    events, large = queue.SimpleQueue(), Echo(os.urandom(5 << 20))
    with closing(Server(lambda _, message: events.put(message), events.put)) as server:
        served = server.attach(Channel((from_peer, to_peer)))
        with closing(Channel((from_server, to_server))) as peer:
            peer.send(Echo(b"up"))
            assert events.get(timeout=DEADLINE) == Echo(b"up")
            served.send(large)
            assert peer.expect(Echo, Deadline(DEADLINE)) == large
        assert events.get(timeout=DEADLINE) is served
        assert isinstance(served.error, ConnectionError)
