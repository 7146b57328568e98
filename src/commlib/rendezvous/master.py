"""MASTER_ADDR and MASTER_PORT: where they lead, and listening there."""

import errno
import ipaddress
import socket
import time
from collections.abc import Callable

from commlib._rpc import Endpoint
from commlib.errors import CommError, CommTimeoutError
from commlib.rendezvous import interfaces, network, variables
from commlib.rendezvous.network import LOOPBACK
from commlib.rendezvous.waiting import InitDeadline
from commlib.settings import Settings

_SECONDS_BETWEEN_LOOKUPS = 0.5

before_listening: list[Callable[[], None]] = []
"""These end any idle server that commlib keeps in this process, which may hold the port."""


def name() -> str:
    """Return MASTER_ADDR, which is empty if it is unset."""
    return (variables.text("MASTER_ADDR") or "").strip("[]")


def route() -> str | None:
    """Return this host's address on the network that MASTER_ADDR chooses, if it does."""
    # Under our launcher the variable is not the user's choice.
    is_chosen = name() and variables.text(variables.LAUNCHER) is None
    return network.address_towards(name()) if is_chosen else None


def endpoints(rank: int, size: int, settings: Settings) -> list[Endpoint]:
    port = variables.integer("MASTER_PORT", 1, 65535)
    if _is_whole_job_here(size):
        return [Endpoint(LOOPBACK, port)]
    found = network.resolve(name(), port) or _await_name(port, rank, settings)
    if any(ipaddress.ip_address(endpoint.host).is_unspecified for endpoint in found):
        raise ValueError(
            f"MASTER_ADDR must be an address of rank 0's host, not the wildcard {name()!r}. "
            f"On one host, use {LOOPBACK}."
        )
    return found


def listen(found: list[Endpoint], size: int) -> socket.socket:
    """As rank 0, listen wherever the other ranks' `endpoints` may lead."""
    if not _is_whole_job_here(size) and _may_differ_elsewhere(found):
        own = [local.address for local in interfaces.local_addresses()]
        found = [Endpoint(network.wildcard(own), found[0].port)]
    for release in before_listening:
        release()
    try:
        return network.listen(found)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            cause = (
                "the port is in use, by another job or program or by a second process with "
                "RANK=0. Choose another MASTER_PORT."
            )
        elif error.errno == errno.EADDRNOTAVAIL:
            cause = f"MASTER_ADDR is not an address of {socket.gethostname()}, where rank 0 runs."
        else:
            cause = str(error.strerror)
        where = " or ".join(map(str, found))
        raise CommError(f"rank 0 cannot listen on {where}: {cause}") from None


def _is_whole_job_here(size: int) -> bool:
    local = variables.text("LOCAL_WORLD_SIZE")
    return local is not None and variables.integer("LOCAL_WORLD_SIZE", 1) == size


def _may_differ_elsewhere(found: list[Endpoint]) -> bool:
    """A host's own name often resolves to loopback, or to all of its addresses."""
    try:
        ipaddress.ip_address(name())
    except ValueError:
        is_own_name = not name().lower().startswith(("localhost", "ip6-"))
        return is_own_name and (len(found) > 1 or network.is_loopback(found[0].host))
    return False


def _await_name(port: int, rank: int, settings: Settings) -> list[Endpoint]:
    # A pod has a name only once it runs. Anywhere else, an unknown name is a mistake.
    if variables.text("KUBERNETES_SERVICE_HOST") is None:
        raise ValueError(f"MASTER_ADDR is {name()!r}, which is no address and no known host name")
    deadline, cause = InitDeadline(settings), f"MASTER_ADDR is {name()!r}, which is no known host"
    while not (found := network.resolve(name(), port)):
        if deadline.warning_due():
            deadline.warn(rank, f"rank 0 ({cause})")
        if deadline.expired:
            message = f"rank 0 did not appear within {deadline.timeout:g} s ({cause})"
            raise CommTimeoutError(message, [0])
        time.sleep(_SECONDS_BETWEEN_LOOKUPS)
    return found
