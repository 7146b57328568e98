"""A job's parameter servers: where they run, and what they are told."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from commlib.rendezvous import roles
from commlib.runtime.hosts import Host, Hosts, parse_hosts
from commlib.runtime.layout import slots_of

# -P, because the working folder may hold anything.
COMMAND = (sys.executable, "-P", "-m", "commlib", "server")

_BESIDE_WORKERS = "workers"


class Servers(NamedTuple):
    hosts: Sequence[Host] = ()
    """A slot is a server. The name "workers" stands for each of the workers' hosts."""
    round_robin: int = 0
    """So many more go to the workers' hosts in turn."""


def parse_servers(given: int | Hosts | None) -> Servers | None:
    """Read `--servers`: a number, or hosts."""
    if isinstance(given, bool):
        raise TypeError(f"servers must be a number, 'workers' or hosts, not {given!r}")
    if isinstance(given, str) and given.strip().removeprefix("-").isdecimal():
        given = int(given)
    if isinstance(given, int):
        if given < 0:
            raise ValueError(f"the number of servers cannot be negative, as {given} is")
        return Servers(round_robin=given) if given else None
    try:
        return None if given is None else Servers(parse_hosts(given))
    except ValueError as error:
        raise ValueError(f"bad servers: {error}") from None


def place(worker_hosts: Sequence[str], servers: Servers | None) -> dict[str, int]:
    """Return the number of servers on each host. Their ranks follow the workers', in this order."""
    if servers is None:
        return {}
    hosts = [Host(worker_hosts[i % len(worker_hosts)], 1) for i in range(servers.round_robin)]
    for host in servers.hosts:
        is_beside = host.name == _BESIDE_WORKERS
        hosts += [Host(name, host.slots) for name in worker_hosts] if is_beside else [host]
    return slots_of(hosts)


def variables(count: int) -> dict[str, str]:
    """Return what every process of a job with `count` servers is told about them."""
    return {roles.SERVERS: str(count), roles.ADDRESS: ""} if count else {}


def own_variables(rank: int) -> dict[str, str]:
    return {roles.SERVER_RANK: str(rank)}
