"""Where the driver listens, and how a host finds its way there before any worker starts."""

import os
import random
import socket
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from commlib._rpc import Channel, Endpoint, dial, keys
from commlib._rpc.client import Unreachable
from commlib.errors import CommError
from commlib.rendezvous import interfaces, network
from commlib.settings import Settings

_DIAL_ATTEMPTS = 10
_DIAL_PAUSE = 0.2


@dataclass(frozen=True)
class JoinToken:
    """What a host needs in order to reach the driver.

    It holds a secret. Others can read what a cluster manager carries, so `seal` it for that.
    """

    endpoints: list[Endpoint]
    secret: bytes = field(repr=False)
    interface: str | None
    ports: range | None

    @classmethod
    def new(cls, endpoints: list[Endpoint], settings: Settings) -> Self:
        """Return one with a random secret."""
        return cls(endpoints, os.urandom(keys.KEY_SIZE), settings.interface, settings.ports)

    def seal(self, public_key: bytes) -> "SealedToken":
        sender = keys.KeyPair()
        sealed = sender.seal(self.secret, public_key)
        return SealedToken(self.endpoints, sealed, sender.public, self.interface, self.ports)


class SealedToken(NamedTuple):
    """A `JoinToken` whose secret only the holder of one private key can read."""

    endpoints: list[Endpoint]
    sealed_secret: bytes
    sender: bytes
    """The public key of the pair that sealed it."""
    interface: str | None
    ports: range | None

    def unseal(self, key_pair: keys.KeyPair) -> JoinToken:
        secret = key_pair.unseal(self.sealed_secret, self.sender)
        return JoinToken(self.endpoints, secret, self.interface, self.ports)


class HostInfo(NamedTuple):
    driver_address: str
    """The one of the driver's addresses that this host reached."""
    address: str
    """This host's own."""
    spare_port: int
    identity: str
    """Equal for two names of one host."""


def listen(
    settings: Settings, *, remote: bool, local: bool
) -> tuple[socket.socket, list[Endpoint]]:
    """Open a port for workers on other hosts, on this one, or both."""
    found = []
    if remote:
        try:
            found = interfaces.candidates(settings.interface)
        except CommError:
            if local:
                raise
            found = interfaces.candidates(None)  # A login host need not be on the ranks' fabric.
    addresses = [each.address for each in found] or [network.LOOPBACK]
    listener = network.listen_for_hosts(addresses, settings.ports)
    return listener, [Endpoint(address, listener.getsockname()[1]) for address in addresses]


def probe(token: JoinToken) -> HostInfo:
    """Run this on a worker's host. A CommError says why workers could not run here."""
    on_loopback = all(network.is_loopback(each.host) for each in token.endpoints)
    chosen = interfaces.candidates(token.interface) if token.interface and not on_loopback else []
    with closing(dial_driver(token)) as channel:
        here, there = channel.socket.getsockname()[0], channel.socket.getpeername()[0]
    address = chosen[0].address if chosen else here
    return HostInfo(there, address, _spare_port(address, token.ports), own_identity())


def own_identity() -> str:
    return f"{socket.gethostname()} {network.identity()}"


def dial_driver(token: JoinToken) -> Channel:
    attempts = 1
    while True:
        try:
            return dial(token.endpoints, token.secret)
        except Unreachable as error:
            # When hundreds of hosts dial at once, the server drops some.
            dropped = any(
                type(outcome) in (ConnectionError, ConnectionResetError)
                for outcome in error.outcomes.values()
            )
            if attempts == _DIAL_ATTEMPTS or not dropped:
                raise CommError(
                    f"it cannot connect back to the launcher ({error}). If a firewall is between "
                    "them, open a range of ports, and name it in COMMLIB_PORTS"
                ) from None
        time.sleep(random.uniform(0, _DIAL_PAUSE * attempts))
        attempts += 1


def _spare_port(address: str, ports: range | None) -> int:
    """Return a port for MASTER_PORT, which commlib leaves to torch.distributed."""
    # PyTorch listens on every address, so the port must be free on all.
    everywhere = address if network.is_loopback(address) else network.wildcard([address])
    if ports is None:
        with network.listen([Endpoint(everywhere, 0)]) as listener:
            return int(listener.getsockname()[1])
    # Ranks take theirs from the bottom of the range. A random choice keeps two jobs apart.
    downwards, quarter = ports[::-1], len(ports) // 4
    order = random.SystemRandom().sample(downwards[:quarter], quarter) + list(downwards[quarter:])
    for port in order:
        with suppress(OSError), network.listen([Endpoint(everywhere, port)]):
            return port
    raise CommError(f"every port from {ports[0]} to {ports[-1]} is in use (COMMLIB_PORTS)")
