"""Shares that balance the links, and pieces that follow the shares."""

import itertools
from collections import Counter
from unittest import mock

import pytest

from commlib.training.servers import pieces
from commlib.training.servers.client import Chunk, ServerClient
from commlib.training.servers.layout import ServerLayout
from commlib.training.servers.protocol import Tag


def link_loads(hosts, layout):
    """Count what each host sends, as a multiple of the tensor."""
    loads = Counter()
    for pusher in layout.pushers:
        for server, share in zip(layout.servers, layout.shares, strict=True):
            if hosts[pusher] != hosts[server]:
                loads[hosts[pusher]] += share
                loads[hosts[server]] += share
    return loads


@pytest.mark.parametrize("n", [2, 3, 4, 8])
@pytest.mark.parametrize("spare", [0, 1, 2, 4, 9])
def test_with_a_server_on_every_host_the_busiest_link_carries_the_least_possible(n, spare):
    hosts = [*range(n), *range(n + spare)]
    layout = ServerLayout.of(hosts, n)
    assert sum(layout.shares) == pytest.approx(1)
    # From 2(n - 1)/n, which is a ring's, down to 1.
    k = min(spare, n)
    least = 2 * n * (n - 1) / (n * n + k * n - 2 * k)
    assert max(link_loads(hosts, layout).values()) == pytest.approx(least)


def test_a_hosts_workers_push_once_and_its_servers_divide_its_share():
    layout = ServerLayout.of([*"abab", *"xxy"], 4)
    assert layout.local_groups == ((0, 2), (1, 3))
    assert dict(zip(layout.servers, layout.shares, strict=True)) == {6: 0.5, 4: 0.25, 5: 0.25}


def test_a_server_beside_only_some_workers_is_balanced_too():
    hosts = [*"abcd", *"axy"]
    loads = link_loads(hosts, ServerLayout.of(hosts, 4))
    assert loads["a"] == pytest.approx(loads["x"]) == pytest.approx(loads["y"])


@pytest.mark.parametrize("count", [0, 1, 2047, 2049, 100_003, 9_500_000, 2**31 + 5])
def test_pieces_cover_a_tensor_once_and_in_the_servers_shares(count):
    layout = ServerLayout.of([*range(4), *range(6)], 4)
    plan = pieces.cut(count, 4 * count, layout)
    ends = [0, *(piece.stop for piece in plan)]
    assert [(piece.start, piece.stop) for piece in plan] == list(itertools.pairwise(ends))
    assert ends[-1] == count
    assert all(0 < 4 * piece.size <= layout.piece + 4096 for piece in plan)
    if count > 1e6:
        for server, share in zip(layout.servers, layout.shares, strict=True):
            taken = sum(piece.size for piece in plan if piece.server == server)
            assert taken / count == pytest.approx(share, abs=0.01)


def test_small_tensors_of_one_size_are_spread_by_the_shares():
    layout = ServerLayout.of([*range(4), *range(6)], 4)
    chosen = [pieces.cut(1024, 4096, layout, position)[0].server for position in range(200)]
    shares = [chosen.count(server) / 200 for server in layout.servers]
    assert shares == pytest.approx(layout.shares, abs=0.02)


def test_no_server_is_sent_more_pieces_than_it_has_asked_for():
    in_flight, most = Counter(), Counter()

    def receive(out, server, tag):
        in_flight[server] += 1
        most[server] = max(most[server], in_flight[server])
        return mock.Mock(wait=lambda _: in_flight.subtract([server]))

    world = mock.Mock(rank=0, irecv=receive)
    client = ServerClient(world, ServerLayout.of(range(9), 1), None, False, 60)
    client.stream(Tag.COLLECTIVE, [Chunk(server, None, None) for server in [1] * 20 + [2, 1, 2]])
    assert most == {1: pieces.MAX_IN_FLIGHT, 2: 2}
    assert not +in_flight
