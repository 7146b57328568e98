"""Generated input for every parser of the rendezvous, and the limits that they state."""

import json
import socket
import struct
from contextlib import ExitStack, closing, contextmanager, suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from spawning import DEADLINE, until_dropped

from commlib.errors import CommError
from commlib.rendezvous import frame_server as server
from commlib.rendezvous import handshake, network
from commlib.rendezvous.channel import MAX_FRAME_SIZE, Channel, Kind, pack_parts, unpack_parts
from commlib.rendezvous.dial import Race, Target, dial
from commlib.rendezvous.network import Endpoint
from commlib.rendezvous.schedulers import pmi
from commlib.rendezvous.schedulers.bootstrap import BootstrapInfo
from commlib.rendezvous.server import RendezvousServer

KEY = b"key"

fuzz = settings(deadline=None, derandomize=True, database=None)
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


def frame(kind, payload):
    return struct.pack("!BI", kind, len(payload)) + payload


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
FIELDS = ["rank", "size", "seconds", "time", "exception", "collective", "lost"]
objects = st.dictionaries(st.sampled_from(FIELDS), st.integers(0, 2) | values)
payloads = st.binary(max_size=20) | objects.map(lambda fields: json.dumps(fields).encode())
frames = st.builds(frame, st.integers(0, max(Kind) + 1), payloads)
HELLO = frame(Kind.HELLO, b'{"rank": 0, "size": 2}')


@contextmanager
def serving():
    listener = network.listen([Endpoint("127.0.0.1", 0)])
    endpoint = Endpoint(*listener.getsockname())
    with closing(RendezvousServer(listener, KEY, 2)) as hub:
        hub.serve_job()
        yield endpoint


def say_and_listen(connection, data):
    connection.settimeout(DEADLINE)
    with suppress(OSError):  # It may have been dropped already.
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
    return until_dropped(connection)


def assert_seats_a_rank(hub):
    with closing(dial(hub, KEY, lambda: 0.1)) as channel:
        assert say_and_listen(channel.socket, HELLO)[0] == Kind.WELCOME


@fuzz
@given(st.sampled_from([b"", handshake.MAGIC, handshake.MAGIC + bytes(8)]), st.binary(), frames)
def test_a_stranger_gets_a_nonce_and_at_most_a_refusal(opening, noise, then):
    with serving() as hub, socket.create_connection(hub) as stranger:
        heard = say_and_listen(stranger, opening + noise + HELLO * 3 + then)
        assert heard[handshake.CHALLENGE_SIZE :] in (b"", handshake.REFUSAL)
        assert_seats_a_rank(hub)


@fuzz
@given(st.integers(0, handshake.RESPONSE_SIZE - 1), st.integers(1, 255))
def test_no_byte_of_a_response_can_be_changed(index, change):
    asked = handshake.challenge()
    response, verdict = handshake.respond(KEY, asked)
    assert handshake.judge(KEY, asked, response) == verdict != handshake.REFUSAL
    forged = bytearray(response)
    forged[index] ^= change
    with suppress(ConnectionError):
        assert handshake.judge(KEY, asked, bytes(forged)) == handshake.REFUSAL


@fuzz
@given(st.sampled_from([b"", handshake.MAGIC]), st.binary(max_size=100) | st.binary(min_size=64))
def test_a_rank_believes_nothing_that_an_impostor_says(opening, noise):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(DEADLINE)
        target = Target(Endpoint(*listener.getsockname()), KEY)
        with closing(Race([target])) as race, listener.accept()[0] as impostor:
            impostor.sendall(opening + noise)
            impostor.shutdown(socket.SHUT_WR)
            while not race.over:
                race.advance(0.1)
            assert isinstance(race.failed[target], ConnectionError)


@fuzz
@given(st.lists(frames | st.just(HELLO) | st.binary(max_size=8), max_size=5))
@example([frame(Kind.HELLO, b"[" * 100_000)])
@example([frame(Kind.HELLO, b'{"rank": Infinity, "size": 2}')])
@example([frame(Kind.HELLO, b'{"rank": 1e999, "size": 2}')])
@example([HELLO, frame(Kind.GIVE_UP, b'{"seconds": 1%s}' % (b"0" * 400))])
def test_no_frame_from_a_rank_stops_the_hub(sent):
    with serving() as hub:
        with closing(dial(hub, KEY, lambda: 0.1)) as channel:
            say_and_listen(channel.socket, b"".join(sent))
        assert_seats_a_rank(hub)


@fuzz
@given(st.lists(st.tuples(st.sampled_from(Kind), st.binary()), max_size=5), st.integers(1, 9))
def test_frames_arrive_whole_however_the_stream_is_cut(sent, step):
    ours, theirs = socket.socketpair()
    stream, received = b"".join(frame(*each) for each in sent), []
    with theirs, closing(Channel(ours)) as channel:
        for start in range(0, len(stream), step):
            theirs.sendall(stream[start : start + step])
            received += iter(channel.receive, None)
    assert received == sent


@fuzz
@given(st.lists(st.binary(max_size=9), max_size=4), st.integers(0, 9), st.binary(max_size=6))
def test_parts_are_read_exactly_or_refused(parts, cut, noise):
    packed = pack_parts(parts)
    assert unpack_parts(packed) == parts
    damaged = packed[: len(packed) - cut] + noise
    with suppress(CommError):
        assert pack_parts(unpack_parts(damaged)) == damaged


@fuzz
@given(st.text(max_size=20) | st.from_regex(r"1,\w*,\d{1,6}(,[\d.:a-f]{0,9}){0,3}", fullmatch=True))
@example("1,,70000,::1")
@example("1,,80,localhost")
def test_an_invitation_is_usable_or_refused(word):
    with suppress(CommError):
        invitation = BootstrapInfo.parse(word)
        assert 0 < invitation.port < 2**16
        for address in invitation.addresses:
            socket.inet_pton(Endpoint(address, 0).family, address)


@fuzz
@given(st.lists(st.sampled_from([b"cmd=response_to_init", b" rc=-1", b"\n"]) | st.binary()))
@example([b"x" * 2 * pmi.MAX_LINE])
def test_a_pmi_server_that_talks_nonsense_is_a_comm_error(words):
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.MonkeyPatch.context() as patch:
        ours.set_inheritable(True)
        for name, value in {"PMI_FD": ours.fileno(), "PMI_RANK": 1, "PMI_SIZE": 2}.items():
            patch.setenv(name, str(value))
        theirs.sendall(b"".join(words))
        theirs.shutdown(socket.SHUT_WR)
        with pytest.raises(CommError, match="PMI server failed"):
            pmi.Client()


def test_a_frame_past_the_limit_is_refused_at_its_header():
    ours, theirs = socket.socketpair()
    with theirs, closing(Channel(ours)) as channel:
        theirs.sendall(struct.pack("!BI", Kind.PART, MAX_FRAME_SIZE))
        assert channel.receive() is None
    with serving() as hub, closing(dial(hub, KEY, lambda: 0.1)) as channel:
        channel.write(struct.pack("!BI", Kind.PART, MAX_FRAME_SIZE + 1))
        assert until_dropped(channel.socket) == b""


def test_one_pending_connection_past_the_limit_drops_the_oldest_at_once(monkeypatch):
    monkeypatch.setattr(handshake, "TIME_LIMIT", 100 * DEADLINE)
    with serving() as hub, ExitStack() as stack:
        pending = []
        for _ in range(server.MAX_PENDING + 1):
            pending.append(stack.enter_context(socket.create_connection(hub, DEADLINE)))
            assert pending[-1].recv(handshake.CHALLENGE_SIZE)
        assert until_dropped(pending[0]) == b""
        pending[1].setblocking(False)
        with pytest.raises(BlockingIOError):
            pending[1].recv(1)
