"""Generated input for every parser of the rendezvous."""

import socket
from contextlib import closing, contextmanager, suppress
from dataclasses import fields
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from spawning import DEADLINE, until_dropped

from commlib._rpc import Endpoint, Message, dial
from commlib._rpc.message import encode
from commlib._util import log
from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.rendezvous import network, protocol
from commlib.rendezvous.exit_report import ExitReport
from commlib.rendezvous.interface import unpack
from commlib.rendezvous.schedulers import pmi
from commlib.rendezvous.schedulers.bootstrap import BootstrapInfo
from commlib.rendezvous.server import RendezvousServer

KEY = b"key"

fuzz = settings(deadline=None, derandomize=True, database=None)
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


values = st.recursive(
    st.integers(0, 2) | st.none() | st.booleans() | st.floats() | st.text(max_size=5) | st.binary(),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
KINDS = [each for each in Message.__subclasses__() if each.__module__ == protocol.__name__]
messages = st.one_of(
    st.builds(kind, *[values] * len(fields(kind))) for kind in (*KINDS, ExitReport)
).map(encode)
HELLO = encode(protocol.Hello(0, 2))


@contextmanager
def serving():
    listener = network.listen([Endpoint("127.0.0.1", 0)])
    endpoint = Endpoint(*listener.getsockname())
    with closing(RendezvousServer(listener, KEY, 2)) as server:
        server.serve_job()
        yield endpoint


@fuzz
@given(st.lists(messages | st.just(HELLO) | st.binary(max_size=8), max_size=5))
@example([HELLO, encode(protocol.TimedOut(10**400))])
@example([HELLO, encode(protocol.TimedOut(float("nan")))])
@example([HELLO, HELLO])
def test_no_message_from_a_rank_stops_the_server_or_is_an_internal_error(sent):
    with serving() as server, mock.patch.object(log.logger, "exception") as logged:
        with closing(dial(server, KEY)) as channel:
            channel.socket.settimeout(DEADLINE)
            with suppress(OSError):  # It may have been dropped already.
                channel.socket.sendall(b"".join(sent))
                channel.socket.shutdown(socket.SHUT_WR)
            until_dropped(channel.socket)
        with closing(dial(server, KEY)) as channel:
            channel.write(HELLO)
            assert channel.expect(protocol.Welcome, Deadline(DEADLINE)).rank == 0
    logged.assert_not_called()


@fuzz
@given(st.lists(st.binary(max_size=9), max_size=4), st.integers(1, 99))
def test_shared_data_is_read_exactly_or_refused(parts, cut):
    packed = encode(protocol.Parts(parts))
    assert unpack(protocol.Parts, packed).parts == parts
    for damaged in (packed[:-cut], packed + bytes(cut), HELLO):
        with pytest.raises(CommError, match="malformed data"):
            unpack(protocol.Parts, damaged)


@fuzz
@given(
    st.text(max_size=20)
    | st.from_regex(r"2,[0-9a-z]*,[01],\d{1,6}(,[\d.:a-f]{0,9}){0,3}", fullmatch=True)
)
@example("2,,0,70000,::1")
@example("2,,0,80,localhost")
def test_bootstrap_info_is_usable_or_refused(word):
    with suppress(CommError):
        info = BootstrapInfo.parse(word)
        assert 0 < info.port < 2**16
        for address in info.addresses:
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
