"""The slots of each host, with all the names of this host counted as one."""

import ipaddress
import socket
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

from commlib._util.deadline import join_all
from commlib.runtime.hosts import Host

_SECONDS_TO_RESOLVE = 2.0
_MOST_LOOKUPS = 256  # At once, each on a thread.


def slots_of(hosts: Sequence[Host]) -> dict[str, int]:
    """Return the slots by host, in order. This host goes by its own name, and needs no ssh."""
    here = _names_of_this_host([host.name for host in hosts])
    slots: dict[str, int] = {}
    for host in hosts:
        name = socket.gethostname() if host.name in here else host.name
        slots[name] = slots.get(name, 0) + host.slots
    return slots


def first_slots(slots: Mapping[str, int], n: int) -> dict[str, int]:
    """Return the first `n` of the slots. A host that gets none is left out."""
    taken = {}
    for host, count in slots.items():
        if n > 0:
            taken[host] = min(n, count)
        n -= count
    return taken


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
