"""Which ranks run on which host."""

import ipaddress
import socket
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from commlib._util.deadline import join_all
from commlib.runtime.hosts import Host

_SECONDS_TO_RESOLVE = 2.0
_MOST_LOOKUPS = 256  # At once, each on a thread.


class Share(NamedTuple):
    """A host's part of a job."""

    host: str
    ranks: range
    remote: bool
    serves: bool = False
    """Whether its processes are parameter servers."""


def lay_out(n: int, hosts: Sequence[Host] | None) -> list[Share]:
    """Fill the hosts' slots in order. All the names of this host count as one, and need no ssh."""
    if hosts is None:
        return [Share(socket.gethostname(), range(n), remote=False)]
    here = _names_of_this_host([host.name for host in hosts])
    slots: dict[str | None, int] = {}
    for host in hosts:
        key = None if host.name in here else host.name
        slots[key] = slots.get(key, 0) + host.slots
    shares, first = [], 0
    for name, count in slots.items():
        if ranks := range(first, min(n, first + count)):
            shares.append(Share(name or socket.gethostname(), ranks, remote=name is not None))
        first += count
    return shares


def _names_of_this_host(names: list[str]) -> set[str]:
    own = socket.gethostname().lower()
    found = {name for name in names if name.lower() in ("localhost", own, own.partition(".")[0])}

    unknown = deque(name for name in names if name not in found and "@" not in name)

    def look_up() -> None:
        with suppress(IndexError):  # No name is left.
            while name := unknown.popleft():
                if _is_this_host(name):
                    found.add(name)

    count = min(len(unknown), _MOST_LOOKUPS)
    threads = [threading.Thread(target=look_up, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    # A name that is slow to resolve may be an alias of ssh's, and ssh reaches this host too.
    join_all(threads, _SECONDS_TO_RESOLVE)
    unknown.clear()
    return found.copy()


def _is_this_host(name: str) -> bool:
    with suppress(OSError, UnicodeError):
        answers = socket.getaddrinfo(name, None, type=socket.SOCK_DGRAM)
        return any(_is_own(family, address) for family, _, _, _, address in answers)
    return False


def _is_own(family: socket.AddressFamily, address: tuple[object, ...]) -> bool:
    # Connecting a datagram socket only looks up the route. To bind would be no test, since
    # hosts with ip_nonlocal_bind let one bind anything.
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address[0], 9, *address[2:]))
        source = probe.getsockname()[0]
        return bool(source == address[0] or ipaddress.ip_address(source).is_loopback)
    return False
