"""Choosing for each host an address that the other hosts really reach.

Names and routing tables are not enough: a host's name may resolve to loopback, and every host may
have a container bridge with one address. So the first rank of each host offers its addresses, and
those of the hosts at distances 1, 2, 4, ... try them all. The handshake is bound to the host, so
reaching some other host, or oneself, does not count.
"""

import socket
from collections.abc import Sequence
from contextlib import closing

from commlib._rpc import Endpoint, Message, Server, handshake, keys
from commlib._rpc.client import ParallelDial, Target
from commlib._rpc.tls import WrongSecret
from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.rendezvous import interfaces, master, network
from commlib.rendezvous.interface import Rendezvous, share
from commlib.rendezvous.interfaces import Local
from commlib.rendezvous.network import LOOPBACK
from commlib.settings import Settings

MAX_OFFERED = 16
"""The most addresses of one host that are tried."""

# An address behind a firewall never answers. Once another one of that host has, it gets this long;
# only if that leaves the hosts with nothing in common do they try again, with the full time limit.
_GRACES = (0.5, handshake.TIME_LIMIT)
_REACHED = "reached"


class _Offer(Message):
    """From the first rank of each host: where it answers handshakes, or why it cannot."""

    host: str = ""
    port: int = 0
    addresses: tuple[Local, ...] = ()
    problem: str = ""


class _Probes(Message):
    outcomes: dict[int, list[str]]
    """For each peer that was tried, what came of each of its addresses."""


def find_address(group: Rendezvous, settings: Settings) -> str:
    """Return the address on which this rank should listen. Every rank calls it."""
    firsts: dict[bytes, int] = {}
    places = group.allgather(network.identity().encode())
    for rank, place in enumerate(places):
        firsts.setdefault(place, rank)
    if len(firsts) == 1:
        return loopback(settings)
    leaders, mine = list(firsts.values()), firsts[places[group.rank]]

    with closing(Server()) as server:
        try:
            offer = _offer(server, group, settings) if group.rank == mine else _Offer()
        except CommError as error:
            offer = _Offer(problem=str(error))
        offers = share(group, offer)
        # Every rank raises the same error, so that none is left waiting.
        for rank in leaders:
            if offers[rank].problem:
                raise CommError(f"on rank {rank}, {offers[rank].problem}")
        for grace in _GRACES:
            peers = neighbours(leaders, mine) if group.rank == mine else []
            # Done before the others time out, so that they name a frozen host and not its probers.
            found = _try_peers(group.secret, offers, peers, grace, settings.timeout / 2)
            heard: dict[int, dict[int, list[str]]] = {rank: {} for rank in leaders}
            for prober, probes in enumerate(share(group, _Probes(found))):
                for rank, outcomes in probes.outcomes.items():
                    heard[rank][prober] = outcomes
            chosen = {rank: _best(offers[rank], heard[rank]) for rank in leaders}
            if None not in chosen.values():
                return str(chosen[mine])
    unreached = next(rank for rank in leaders if chosen[rank] is None)
    raise CommError(_no_route(offers, unreached, heard[unreached]))


def loopback(settings: Settings) -> str:
    """Return the address for a job on one host, where a wrong `interface` is still an error."""
    if settings.interface is not None:
        interfaces.candidates(settings.interface)
    return LOOPBACK


def neighbours(leaders: Sequence[int], own: int) -> list[int]:
    """Return the hosts that `own` tries, by their first ranks."""
    count, index = len(leaders), leaders.index(own)
    return [leaders[(index + (1 << k)) % count] for k in range((count - 1).bit_length())]


def _offer(server: Server, group: Rendezvous, settings: Settings) -> _Offer:
    """Answer handshakes at this host's addresses, and return what the others need to try them."""
    found = interfaces.candidates(settings.interface)
    if not found:
        raise CommError(
            f"{socket.gethostname()} has no address other than loopback, but the job spans hosts"
        )
    if settings.interface is None and len(found) > 1:
        first = master.route()
        found.sort(key=lambda local: local.address != first)
    del found[MAX_OFFERED:]
    listener = network.listen_for_hosts([local.address for local in found], settings.ports)
    port = listener.getsockname()[1]
    server.listen(listener, _key(group.secret, group.rank))
    return _Offer(socket.gethostname(), port, tuple(found))


def _try_peers(
    secret: bytes, offers: Sequence[_Offer], peers: Sequence[int], grace: float, seconds: float
) -> dict[int, list[str]]:
    """Return what came of each address of each peer."""
    targets = {
        peer: [
            Target(Endpoint(local.address, offers[peer].port), _key(secret, peer))
            for local in offers[peer].addresses
        ]
        for peer in peers
    }
    with closing(
        ParallelDial((target for each in targets.values() for target in each), seconds)
    ) as dials:
        rest: Deadline | None = None
        # A busy host is waited for, so that its load does not decide which network is used.
        while not dials.over and (not (rest and rest.expired) or dials.has_connected):
            dials.advance(0.05)
            if not rest and all(dials.reached.keys() & each for each in targets.values()):
                rest = Deadline(grace)

    def outcome(target: Target) -> str:
        error = dials.failed.get(target, TimeoutError("no answer"))
        if isinstance(error, WrongSecret):
            return "another host"
        return _REACHED if target in dials.reached else error.strerror or str(error)

    return {peer: [outcome(target) for target in each] for peer, each in targets.items()}


def _best(offer: _Offer, heard: dict[int, list[str]]) -> str | None:
    for index, local in enumerate(offer.addresses):
        if all(outcomes[index] == _REACHED for outcomes in heard.values()):
            return local.address
    return None


def _no_route(offers: Sequence[_Offer], rank: int, heard: dict[int, list[str]]) -> str:
    offer = offers[rank]
    lines = [f"no address of {offer.host} (rank {rank}) is reached by the other hosts"]
    for index, local in enumerate(offer.addresses):
        tried = "; ".join(f"from {offers[r].host}: {each[index]}" for r, each in heard.items())
        lines.append(f"  {Endpoint(local.address, offer.port)} ({local.interface})  {tried}")
    lines.append(
        "COMMLIB_INTERFACE chooses the addresses to try. If a firewall is in the way, open a range "
        "of ports and name it in COMMLIB_PORTS."
    )
    return "\n".join(lines)


def _key(secret: bytes, rank: int) -> bytes:
    return keys.derive(secret, b"route", b"%d" % rank)
