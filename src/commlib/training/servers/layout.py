"""Which workers push to the servers, and how much of a tensor each server takes."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

from commlib.communicator import Communicator
from commlib.rendezvous import network

PIECE = 64 << 10
"""All workers send to a server at once, so larger pieces overflow the queue of a slow link."""


class ServerLayout(NamedTuple):
    workers: int
    local_groups: tuple[tuple[int, ...], ...]
    """Workers that sum among themselves first. The first of each group pushes the sum."""
    servers: tuple[int, ...]
    """The ranks of the servers that have a share, the largest share first."""
    shares: tuple[float, ...]
    piece: int = PIECE
    """The most bytes in one message."""

    @classmethod
    def of(cls, hosts: Sequence[Hashable], workers: int) -> Self:
        """`hosts` has the host of each worker, and then that of each server."""
        by_host: dict[Hashable, list[int]] = {}
        for rank in range(workers):
            by_host.setdefault(hosts[rank], []).append(rank)
        # On a single host, summing locally first would save no network traffic.
        local_groups = by_host.values() if len(by_host) > 1 else [[rank] for rank in range(workers)]
        neighbours = Counter(hosts[workers:])
        beside = len(neighbours.keys() & by_host.keys())
        own, spare = _balance(len(by_host), beside, len(neighbours) - beside)
        shares = {
            rank: (own if hosts[rank] in by_host else spare) / neighbours[hosts[rank]]
            for rank in range(workers, len(hosts))
        }
        # So the pieces do not depend on the order in which the servers came.
        servers = sorted(filter(shares.get, shares), key=lambda rank: -shares[rank])
        return cls(
            workers,
            tuple(map(tuple, local_groups)),
            tuple(servers),
            tuple(map(shares.__getitem__, servers)),
        )

    @property
    def pushers(self) -> list[int]:
        return [group[0] for group in self.local_groups]


def _balance(hosts: int, beside: int, spare: int) -> tuple[float, float]:
    """Return the share of a workers' host that has a server, and that of a spare host.

    With a share c, the first kind's link carries 1 + (hosts - 2)c of a tensor each way. With a
    share s, the second kind's carries hosts * s. These make the two equal.
    """
    if beside and (hosts == 1 or not spare):
        return 1 / beside, 0
    own = max(hosts - spare, 0) / (hosts * beside + spare * (hosts - 2)) if beside else 0
    return own, (1 - beside * own) / spare


def exchange_layout(
    world: Communicator, host_id: str | None, is_asynchronous: bool | None, piece: int = PIECE
) -> tuple[ServerLayout, bool, Communicator | None]:
    """Collective. Return the layout, the mode, and a communicator of the local group, if any.

    A server passes None as the mode, and takes rank 0's `piece`.
    """
    everyone = world.allgather_object(((host_id, network.identity()), is_asynchronous))
    workers = sum(mode is not None for _, mode in everyone)
    layout = ServerLayout.of([host for host, _ in everyone], workers)
    layout = layout._replace(piece=world.broadcast_object(piece))
    mine = (group[0] for group in layout.local_groups if world.rank in group and len(group) > 1)
    return layout, everyone[0][1], world.split(next(mine, None))
