"""Choosing for each host an address that the other hosts really reach.

Names and routing tables mislead: a host's name may resolve to loopback, and every host may have a
container bridge with one address. So the first rank of each host offers its addresses, and those
of the hosts at distances 1, 2, 4, ... try them all. The handshake is bound to the host, so reaching
some other host, or oneself, does not count.
"""

import hmac
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.rendezvous import handshake, interfaces, master, network
from commlib.rendezvous.dial import Race, Target, WrongSecret
from commlib.rendezvous.frame_server import Server
from commlib.rendezvous.interface import Rendezvous, share
from commlib.rendezvous.network import LOOPBACK, Endpoint
from commlib.settings import Settings

MAX_OFFERED = 16
"""The most addresses of one host that are tried."""

# An address behind a firewall never answers. Once another one of that host has, it gets this long;
# only if that leaves the hosts with nothing in common do they try again, and wait it out.
_GRACES = (0.5, handshake.TIME_LIMIT)
_REACHED = "reached"


def find_address(group: Rendezvous, settings: Settings) -> str:
    """Return the address on which this rank should listen. Every rank calls it."""
    firsts: dict[str, int] = {}
    places = [each["network"] for each in share(group, network=network.identity())]
    for rank, place in enumerate(places):
        firsts.setdefault(place, rank)
    if len(firsts) == 1:
        return loopback(settings)
    leaders, mine = list(firsts.values()), firsts[places[group.rank]]

    with ExitStack() as stack:
        offer: dict[str, Any] = {}
        try:
            if group.rank == mine:
                offer = stack.enter_context(_offered(group, settings))
        except CommError as error:
            offer = {"problem": str(error)}
        offers = share(group, **offer)
        # Every rank raises the same error, so that none is left waiting.
        for rank in leaders:
            if problem := offers[rank].get("problem"):
                raise CommError(f"on rank {rank}, {problem}")
        for grace in _GRACES:
            peers = neighbours(leaders, mine) if group.rank == mine else []
            # Done before the others time out, so that they blame a frozen host and not its probers.
            found = _try_peers(group.secret, offers, peers, grace, settings.timeout / 2)
            reports = share(group, **found)
            heard: dict[int, dict[int, list[str]]] = {rank: {} for rank in leaders}
            for prober in leaders:
                for rank, outcomes in reports[prober].items():
                    heard[int(rank)][prober] = outcomes
            chosen = {rank: _best(offers[rank], heard[rank]) for rank in leaders}
            if None not in chosen.values():
                return str(chosen[mine])
    stranded = next(rank for rank in leaders if chosen[rank] is None)
    raise CommError(_no_route(offers, stranded, heard[stranded]))


def loopback(settings: Settings) -> str:
    """Return the address for a job on one host, where a wrong `interface` is still an error."""
    if settings.interface is not None:
        interfaces.candidates(settings.interface)
    return LOOPBACK


def neighbours(leaders: Sequence[int], own: int) -> list[int]:
    """Return the hosts that `own` tries, by their first ranks."""
    count, index = len(leaders), leaders.index(own)
    return [leaders[(index + (1 << k)) % count] for k in range((count - 1).bit_length())]


@contextmanager
def _offered(group: Rendezvous, settings: Settings) -> Iterator[dict[str, Any]]:
    """Answer handshakes at this host's addresses, and give what the others need to try them."""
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
    server = Server(listener, _key(group.secret, group.rank), lambda *_: None, lambda _: None)
    server.accepting = True
    server.start()
    with closing(server):
        addresses = [(local.address, local.interface) for local in found]
        yield {"host": socket.gethostname(), "port": port, "addresses": addresses}


def _try_peers(
    secret: bytes, offers: Sequence[Any], peers: Sequence[int], grace: float, seconds: float
) -> dict[str, list[str]]:
    """Return what came of each address of each peer."""
    targets = {
        peer: [
            Target(Endpoint(address, offers[peer]["port"]), _key(secret, peer))
            for address, _ in offers[peer]["addresses"]
        ]
        for peer in peers
    }
    with closing(Race((target for each in targets.values() for target in each), seconds)) as race:
        rest: Deadline | None = None
        # A busy host is waited for, so that its load does not decide which network is used.
        while not race.over and (not (rest and rest.expired) or race.in_conversation):
            race.advance(0.05)
            if not rest and all(race.reached.keys() & each for each in targets.values()):
                rest = Deadline(grace)

    def outcome(target: Target) -> str:
        error = race.failed.get(target, TimeoutError("no answer"))
        if isinstance(error, WrongSecret):
            return "another host"
        return _REACHED if target in race.reached else error.strerror or str(error)

    return {str(peer): [outcome(target) for target in each] for peer, each in targets.items()}


def _best(offer: Any, heard: dict[int, list[str]]) -> str | None:
    for index, (address, _) in enumerate(offer["addresses"]):
        if all(outcomes[index] == _REACHED for outcomes in heard.values()):
            return str(address)
    return None


def _no_route(offers: Sequence[Any], rank: int, heard: dict[int, list[str]]) -> str:
    offer = offers[rank]
    lines = [f"no address of {offer['host']} (rank {rank}) is reached by the other hosts"]
    for index, (address, interface) in enumerate(offer["addresses"]):
        tried = "; ".join(f"from {offers[r]['host']}: {each[index]}" for r, each in heard.items())
        lines.append(f"  {Endpoint(address, offer['port'])} ({interface})  {tried}")
    lines.append(
        "COMMLIB_INTERFACE chooses the addresses to try. If a firewall is in the way, open a range "
        "of ports and name it in COMMLIB_PORTS."
    )
    return "\n".join(lines)


def _key(secret: bytes, rank: int) -> bytes:
    return hmac.digest(secret, b"route to %d" % rank, "sha256")
