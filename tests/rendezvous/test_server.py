"""A hub in this process, and connections to it that misbehave."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from spawning import DEADLINE, free_port, until_dropped

from commlib.errors import CommError, CommTimeoutError, PeerLostError
from commlib.rendezvous import frame_server as server
from commlib.rendezvous import handshake, network
from commlib.rendezvous.channel import Kind
from commlib.rendezvous.client import RendezvousClient, ServerKind
from commlib.rendezvous.dial import dial
from commlib.rendezvous.network import Endpoint
from commlib.rendezvous.server import RendezvousServer
from commlib.settings import Settings

KEY = b"key"


@pytest.fixture
def hub():
    listener = network.listen([Endpoint("127.0.0.1", 0)])
    endpoint = Endpoint(*listener.getsockname())
    with closing(RendezvousServer(listener, KEY, 2)) as hub:
        hub.serve_job()
        yield endpoint


def meet(hub, act=lambda member: member.allgather(b"%d" % member.rank), timeout=DEADLINE):
    def rank(number):
        with RendezvousClient(number, 2, KEY, Settings(timeout=timeout)) as member:
            member.connect([hub], ServerKind.LAUNCHER)
            return act(member)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(rank, range(2)))


def test_parts_may_be_empty_or_large(hub):
    parts = [b"", bytes(range(256)) * 20_000]
    assert meet(hub, lambda member: member.allgather(parts[member.rank])) == [parts, parts]


def test_each_meeting_has_a_secret_of_its_own(hub):
    first, second = (meet(hub, lambda member: member.secret) for _ in range(2))
    assert first[0] == first[1] != second[0] == second[1]


def test_a_rank_that_leaves_between_allgathers_is_lost(hub):
    def act(member):
        member.allgather(b"")
        if member.rank == 0:
            with pytest.raises(PeerLostError) as caught:
                member.allgather(b"")
            return caught.value.ranks

    assert meet(hub, act) == [[1], None]


def test_a_rank_that_stalls_between_allgathers_is_named(hub):
    def act(member):
        if member.rank == 1:
            member._channel.wait(DEADLINE)
        with pytest.raises(CommTimeoutError) as caught:
            member.allgather(b"")
        return caught.value.ranks

    assert meet(hub, act, timeout=1) == [[1], [1]]


def test_a_stranger_is_dropped_and_learns_only_a_nonce(hub):
    with socket.create_connection(hub) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n" * 20)
        assert len(until_dropped(stranger)) <= handshake.CHALLENGE_SIZE
    assert meet(hub) == [[b"0", b"1"]] * 2


def test_a_recorded_response_does_not_work_again(hub):
    response, _ = handshake.respond(KEY, handshake.challenge())
    with socket.create_connection(hub) as stranger:
        stranger.sendall(response)
        assert until_dropped(stranger).endswith(handshake.REFUSAL)


def test_silent_connections_do_not_crowd_out_ranks(hub):
    with ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(hub))
            for _ in range(server.MAX_PENDING + 10)
        ]
        assert meet(hub) == [[b"0", b"1"]] * 2
        assert len(until_dropped(silent[0])) == handshake.CHALLENGE_SIZE


def test_a_silent_connection_is_dropped_in_time(hub, monkeypatch):
    monkeypatch.setattr(handshake, "TIME_LIMIT", 0.1)
    with socket.create_connection(hub) as silent:
        assert len(until_dropped(silent)) == handshake.CHALLENGE_SIZE


@pytest.mark.parametrize(
    "misbehave",
    [
        lambda channel: channel.write(b"\x02\xff\xff\xff\xff"),
        lambda channel: channel.write(b"\x63\0\0\0\0"),
        lambda channel: channel.send(Kind.HELLO, b"\xff{"),
        lambda channel: channel.send(Kind.HELLO, b"[]"),
        lambda channel: channel.send(Kind.PART, b"before hello"),
        lambda channel: channel.send(Kind.START, b"{}"),
    ],
)
def test_a_malformed_frame_costs_only_its_connection(hub, misbehave):
    with closing(dial(hub, KEY, lambda: 0.1)) as channel:
        misbehave(channel)
        assert until_dropped(channel.socket) == b""
    assert meet(hub) == [[b"0", b"1"]] * 2


@pytest.mark.parametrize(
    ("greeting", "message"),
    [(handshake.challenge(), "wrong secret"), (b"SSH-2.0-".ljust(40), "another program")],
    ids=["impostor", "other program"],
)
def test_a_rank_checks_the_hub_too(greeting, message):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(DEADLINE)
        attempt = pool.submit(dial, Endpoint(*listener.getsockname()), KEY, lambda: 0.1)
        with listener.accept()[0] as connection:
            connection.sendall(greeting + b"\1" * handshake.VERDICT_SIZE)
            with pytest.raises(CommError, match=message):
                attempt.result(DEADLINE)


def test_a_rank_0_that_invited_and_is_gone_is_lost():
    gone = Endpoint("127.0.0.1", free_port())
    with pytest.raises(PeerLostError, match=f"rank 0 is gone.*{gone}: Connection refused"):
        RendezvousClient(1, 2, KEY, Settings(timeout=DEADLINE)).connect(
            [gone], ServerKind.ANNOUNCED
        )


def test_of_several_endpoints_the_one_that_proves_the_secret_is_used(hub):
    with ExitStack() as stack:
        silent = stack.enter_context(network.listen([Endpoint("127.0.0.1", 0)]))
        listener = network.listen([Endpoint("127.0.0.1", 0)])
        decoys = [Endpoint(*each.getsockname()) for each in (silent, listener)]
        stack.enter_context(closing(RendezvousServer(listener, b"another job", 2))).serve_job()
        decoys.append(Endpoint("127.0.0.1", free_port()))
        with closing(dial([*decoys, hub], KEY, lambda: 0.1)) as channel:
            assert channel.socket.getpeername() == hub
        with pytest.raises(CommError, match=f"wrong secret.*{decoys[2]}: Connection refused"):
            dial(decoys[1:], KEY, lambda: 0.1)
