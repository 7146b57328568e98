"""A rendezvous server in this process, and connections to it that misbehave."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from spawning import DEADLINE, free_port, until_dropped

from commlib._rpc import Endpoint, dial
from commlib._rpc.message import HEADER, encode
from commlib.errors import CommTimeoutError, PeerLostError
from commlib.rendezvous import network
from commlib.rendezvous.client import RendezvousClient, ServerKind
from commlib.rendezvous.protocol import Hello, Part, Start
from commlib.rendezvous.server import RendezvousServer
from commlib.settings import Settings

KEY = b"key"


@pytest.fixture
def server():
    listener = network.listen([Endpoint("127.0.0.1", 0)])
    endpoint = Endpoint(*listener.getsockname())
    with closing(RendezvousServer(listener, KEY, 2)) as server:
        server.serve_job()
        yield endpoint


def run_round(server, act=lambda client: client.allgather(b"%d" % client.rank), timeout=DEADLINE):
    def rank(number):
        with RendezvousClient(Hello(number, 2), KEY, Settings(timeout=timeout)) as client:
            client.connect([server], ServerKind.LAUNCHER)
            return act(client)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(rank, range(2)))


def test_parts_may_be_empty_or_large(server):
    parts = [b"", bytes(range(256)) * 20_000]
    assert run_round(server, lambda client: client.allgather(parts[client.rank])) == [parts, parts]


def test_each_round_has_a_secret_of_its_own(server):
    first, second = (run_round(server, lambda client: client.secret) for _ in range(2))
    assert first[0] == first[1] != second[0] == second[1]


def test_a_rank_that_leaves_between_allgathers_is_lost(server):
    def act(client):
        client.allgather(b"")
        if client.rank == 0:
            with pytest.raises(PeerLostError) as caught:
                client.allgather(b"")
            return caught.value.ranks

    assert run_round(server, act) == [[1], None]


def test_a_rank_that_stalls_between_allgathers_is_named(server):
    def act(client):
        if client.rank == 1:
            client._channel.wait(DEADLINE)
        with pytest.raises(CommTimeoutError) as caught:
            client.allgather(b"")
        return caught.value.ranks

    assert run_round(server, act, timeout=4) == [[1], [1]]


@pytest.mark.parametrize(
    "data",
    [
        HEADER.pack(2**32 - 1, 0),
        HEADER.pack(0, 0),
        HEADER.pack(2, 0) + b"\xff{",
        HEADER.pack(2, 0) + b"[]",
        encode(Hello("0", 2)),
        encode(Part(b"before hello")),
        encode(Start(b"", True)),
    ],
)
def test_a_malformed_message_costs_only_its_connection(server, data):
    with closing(dial(server, KEY)) as channel:
        channel.write(data)
        assert until_dropped(channel.socket) == b""
    assert run_round(server) == [[b"0", b"1"]] * 2


def test_a_rank_0_that_published_its_address_and_is_gone_is_lost():
    gone = Endpoint("127.0.0.1", free_port())
    with pytest.raises(PeerLostError, match=f"rank 0 is gone.*{gone}: Connection refused"):
        RendezvousClient(Hello(1, 2), KEY, Settings(timeout=DEADLINE)).connect(
            [gone], ServerKind.ANNOUNCED
        )
