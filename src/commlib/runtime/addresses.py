"""What a host finds out before any rank starts: its way to the hub, and a port for PyTorch."""

import os
import random
import socket
import time
from contextlib import closing, suppress
from typing import Any, NamedTuple, Self

from commlib._rpc import Endpoint
from commlib.errors import CommError
from commlib.rendezvous import interfaces, network
from commlib.runtime.link import from_wire, to_wire
from commlib.runtime.old_channel import Channel
from commlib.runtime.old_dial import Unreachable, dial

_ATTEMPTS = 10
_PAUSE = 0.2


class JoinToken(NamedTuple):
    hub: list[Endpoint]
    secret: str
    interface: str | None
    ports: range | None

    def fields(self) -> dict[str, object]:
        ports = self.ports and [self.ports.start, self.ports.stop]
        return self._asdict() | {"secret": to_wire(self.secret), "ports": ports}

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        hub = [Endpoint(*endpoint) for endpoint in fields["hub"]]
        ports = fields["ports"] and range(*fields["ports"])
        return cls(hub, from_wire(fields["secret"]), fields["interface"], ports)


class HostInfo(NamedTuple):
    hub_address: str
    """The one of the launcher's addresses that this host reached."""
    address: str
    """This host's own."""
    spare_port: int
    identity: str
    """Equal for two names of one host."""


def probe(request: JoinToken) -> HostInfo:
    """On another host than the launcher's. A CommError says why ranks could not work here."""
    chosen = interfaces.candidates(request.interface) if request.interface else []
    with closing(reach_hub(request)) as channel:
        here, there = channel.socket.getsockname()[0], channel.socket.getpeername()[0]
    address = chosen[0].address if chosen else here
    identity = f"{socket.gethostname()} {network.identity()}"
    return HostInfo(there, address, spare_port(address, request.ports), identity)


def reach_hub(request: JoinToken) -> Channel:
    attempts = 1
    while True:
        try:
            return dial(request.hub, os.fsencode(request.secret), lambda: _PAUSE)
        except Unreachable as error:
            # When hundreds of hosts call at once, the hub hangs up on some.
            hung_up = (ConnectionError, ConnectionResetError)
            if attempts == _ATTEMPTS or not any(
                type(e) in hung_up for e in error.outcomes.values()
            ):
                raise CommError(
                    f"it cannot connect back to the launcher ({error}). If a firewall is between "
                    "them, open a range of ports, and name it in COMMLIB_PORTS"
                ) from None
        time.sleep(random.uniform(0, _PAUSE * attempts))
        attempts += 1


def spare_port(address: str, ports: range | None) -> int:
    """Return a port for MASTER_PORT, which commlib leaves to torch.distributed."""
    # PyTorch listens on every address, so the port must be free on all.
    everywhere = address if network.is_loopback(address) else network.wildcard([address])
    if ports is None:
        with network.listen([Endpoint(everywhere, 0)]) as listener:
            return int(listener.getsockname()[1])
    # Ranks take theirs from the bottom of the range. Chance keeps two jobs apart.
    downwards, quarter = ports[::-1], len(ports) // 4
    order = random.SystemRandom().sample(downwards[:quarter], quarter) + list(downwards[quarter:])
    for port in order:
        with suppress(OSError), network.listen([Endpoint(everywhere, port)]):
            return port
    raise CommError(f"every port from {ports[0]} to {ports[-1]} is in use (COMMLIB_PORTS)")
