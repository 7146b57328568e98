"""Addresses: resolving them, and listening on them."""

import errno
import ipaddress
import os
import re
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress

from commlib._rpc import Endpoint
from commlib.errors import CommError

LOOPBACK = "127.0.0.1"

_DISCARD_PORT = 9


def resolve(host: str, port: int) -> list[Endpoint]:
    """Return the addresses of `host`, IPv4 first, or none if it is unknown."""
    found: list[Endpoint] = []

    def look_up() -> None:
        with suppress(OSError, UnicodeError):
            answers = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            found.extend(Endpoint(str(answer[4][0]), port) for answer in answers)

    # The C library's resolver cannot be interrupted, and Ctrl-C must work while DNS is down.
    thread = threading.Thread(target=look_up, name="commlib-resolve", daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.1)
    return sorted(dict.fromkeys(found), key=lambda endpoint: endpoint.family)


def listen(endpoints: Sequence[Endpoint], ports: range | None = None) -> socket.socket:
    """Listen on the first of `endpoints` that belongs to this host.

    Port 0 stands for any free one: of `ports`, which is that setting, if it is given.
    """
    *others, last = endpoints
    for endpoint in others:
        try:
            return _listen(endpoint, ports)
        except OSError as error:
            # Moving on from a taken port would split the ranks between two listeners.
            if error.errno == errno.EADDRINUSE:
                raise
    return _listen(last, ports)


def listen_for_hosts(addresses: Sequence[str], ports: range | None = None) -> socket.socket:
    """Listen on one free port at all of this host's `addresses`: with several, on the wildcard."""
    where = addresses[0] if len(addresses) == 1 else wildcard(addresses)
    try:
        return listen([Endpoint(where, 0)], ports)
    except OSError as error:
        raise CommError(f"cannot listen on {where}: {error.strerror}") from None


def wildcard(addresses: Sequence[str]) -> str:
    """Return the address on which `listen` covers all of `addresses`."""
    return "::" if any(":" in address for address in addresses) else "0.0.0.0"


def _listen(endpoint: Endpoint, ports: range | None) -> socket.socket:
    if endpoint.port or ports is None:
        return socket.create_server(
            endpoint,
            family=endpoint.family,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=endpoint.host == "::",
        )
    for port in ports:
        try:
            return _listen(Endpoint(endpoint.host, port), None)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(
        errno.EADDRINUSE, f"every port from {ports[0]} to {ports[-1]} is in use (COMMLIB_PORTS)"
    )


def is_within_host(connection: socket.socket) -> bool:
    """Tell whether both ends of a connection are on this host."""
    if connection.family == socket.AF_UNIX:
        return True
    here, there = connection.getsockname()[0], connection.getpeername()[0]
    return here == there or is_loopback(there)


def is_loopback(address: str) -> bool:
    # A listener for both families sees an IPv4 peer behind this prefix.
    return ipaddress.ip_address(re.sub(r"^::ffff:(?=.*\.)", "", address)).is_loopback


def identity() -> str:
    """Return a name that two processes share only if they have one loopback interface."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def address_towards(host: str) -> str | None:
    """Return the local address from which `host` is reached, unless that is loopback."""
    for endpoint in resolve(host, _DISCARD_PORT):
        # Connecting a datagram socket only looks up the route: nothing is sent.
        with suppress(OSError), socket.socket(endpoint.family, socket.SOCK_DGRAM) as probe:
            probe.connect(endpoint)
            address: str = probe.getsockname()[0]
            if not is_loopback(address):
                return address
    return None
