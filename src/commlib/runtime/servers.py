"""A job's parameter servers: where they run, and what they are told."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from commlib.rendezvous import roles
from commlib.runtime.hosts import Host, Hosts, parse_hosts
from commlib.runtime.layout import Share, lay_out
from commlib.runtime.order import Order

_BESIDE_WORKERS = "workers"


class Servers(NamedTuple):
    hosts: Sequence[Host] = ()
    """A slot is a server. The name "workers" stands for each of the workers' hosts."""
    dealt: int = 0
    """So many more are dealt out to the workers' hosts."""


def parse_servers(given: int | Hosts | None) -> Servers | None:
    """Read `--servers`: a number, or hosts."""
    if isinstance(given, bool):
        raise TypeError(f"servers must be a number, 'workers' or hosts, not {given!r}")
    if isinstance(given, str) and given.strip().removeprefix("-").isdecimal():
        given = int(given)
    if isinstance(given, int):
        if given < 0:
            raise ValueError(f"the number of servers cannot be negative, as {given} is")
        return Servers(dealt=given) if given else None
    try:
        return None if given is None else Servers(parse_hosts(given))
    except ValueError as error:
        raise ValueError(f"bad servers: {error}") from None


def with_servers(workers: Sequence[Share], servers: Servers | None) -> list[Share]:
    """Return the workers' shares and then the servers', whose ranks follow theirs."""
    if servers is None:
        return list(workers)
    hosts = [Host(workers[i % len(workers)].host, 1) for i in range(servers.dealt)]
    for host in servers.hosts:
        is_beside = host.name == _BESIDE_WORKERS
        hosts += [Host(share.host, host.slots) for share in workers] if is_beside else [host]
    first = workers[-1].ranks.stop
    return [
        *workers,
        *(
            Share(host, range(first + ranks.start, first + ranks.stop), remote, serves=True)
            for host, ranks, remote, _ in lay_out(sum(host.slots for host in hosts), hosts)
        ),
    ]


def variables(layout: Sequence[Share]) -> dict[str, str]:
    """Return what every process of the job is told about its servers."""
    count = sum(len(share.ranks) for share in layout if share.serves)
    return {roles.SERVERS: str(count), roles.ADDRESS: ""} if count else {}


def order(share: Share, env: dict[str, str]) -> Order:
    # -P, because the working folder may hold anything. Unbound, since workers may have all cores.
    command = [sys.executable, "-P", "-m", "commlib", "server"]
    places = {rank: {roles.SERVER_RANK: str(rank)} for rank in share.ranks}
    return Order(command, env, places, bind=False)
