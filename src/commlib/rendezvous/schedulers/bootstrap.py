"""Rendezvous at rank 0, which publishes its address and the secret through PMI or PMIx.

They carry nothing else, because their own barriers would not say which ranks are missing.
"""

import atexit
import ipaddress
import os
import socket
from contextlib import suppress
from typing import NamedTuple, Protocol, Self

from commlib._rpc import Endpoint
from commlib.errors import CommError, CommTimeoutError
from commlib.rendezvous import interfaces, network
from commlib.rendezvous.client import RendezvousClient, ServerKind, closed_on_error
from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.network import LOOPBACK
from commlib.rendezvous.protocol import Hello
from commlib.rendezvous.routes import MAX_OFFERED
from commlib.rendezvous.secret import new_secret
from commlib.rendezvous.server import RendezvousServer
from commlib.rendezvous.single import SingleRank
from commlib.rendezvous.waiting import InitDeadline
from commlib.settings import Settings

_VERSION = "1"


class BootstrapStore(Protocol):
    """A launcher's key-value store, in which rank 0 posts one word for the others to read."""

    rank: int
    size: int

    def post(self, word: str) -> None: ...

    def read(self) -> str | None:
        """Return the word, or None if it is not there yet."""

    def release(self) -> None:
        """Nothing more will be posted or read."""


class BootstrapInfo(NamedTuple):
    secret: str
    """Empty if the user set one, which never enters the store."""
    port: int
    addresses: tuple[str, ...]

    def __str__(self) -> str:
        # PMI-1 allows no space or equals sign, and 1,024 bytes to a line.
        return ",".join((_VERSION, self.secret, str(self.port), *self.addresses))

    @classmethod
    def parse(cls, word: str) -> Self:
        with suppress(ValueError):
            version, secret, port, *listed = word.split(",")
            addresses = tuple(str(ipaddress.ip_address(each)) for each in listed)
            if version == _VERSION and addresses and 0 < int(port) < 2**16:
                return cls(secret, int(port), addresses)
        raise CommError("what rank 0 posted is malformed: does it run this version of commlib?")


class Bootstrap:
    """Finds rank 0 once, and uses that address for every `init` of this process."""

    def __init__(self, store: BootstrapStore, *, one_host: bool) -> None:
        self._store = store
        self._one_host = one_host
        self._info: BootstrapInfo | None = None
        # Rank 0 cannot post another port, so it keeps this one. Only `init` accepts on it.
        self._listener: socket.socket | None = None

    def join(self, settings: Settings) -> Rendezvous:
        rank, size = self._store.rank, self._store.size
        if size == 1:
            self._store.release()
            return SingleRank()
        deadline = InitDeadline(settings)
        if self._info is None:
            self._info = self._await(deadline) if rank else self._publish(settings)
        secret, port, addresses = self._info
        if not (settings.secret or secret):
            raise CommError(
                f"wrong secret: rank 0 has COMMLIB_SECRET, and rank {rank} on "
                f"{socket.gethostname()} has none. Pass it to every host (Open MPI needs "
                "-x COMMLIB_SECRET), or to none."
            )
        key = os.fsencode(settings.secret or secret)
        with closed_on_error(RendezvousClient(Hello(rank, size), key, settings)) as client:
            if self._listener is not None:
                client.serve(RendezvousServer(self._listener.dup(), key, size))
            else:
                client.connect(
                    [Endpoint(each, port) for each in addresses], ServerKind.ANNOUNCED, deadline
                )
        self._store.release()
        return client

    def _publish(self, settings: Settings) -> BootstrapInfo:
        found = [] if self._one_host else interfaces.candidates(settings.interface)
        addresses = tuple(local.address for local in found[:MAX_OFFERED]) or (LOOPBACK,)
        listener = network.listen_for_hosts(addresses, settings.ports)
        secret = "" if settings.secret else new_secret()
        info = BootstrapInfo(secret, listener.getsockname()[1], addresses)
        try:
            self._store.post(str(info))
        except BaseException:
            listener.close()
            raise
        self._listener = listener
        atexit.register(listener.close)
        return info

    def _await(self, deadline: InitDeadline) -> BootstrapInfo:
        while (word := self._store.read()) is None:
            if deadline.warning_due():
                deadline.warn(self._store.rank, "rank 0")
            if deadline.expired:
                message = f"rank 0 did not reach init within {deadline.timeout:g} s"
                raise CommTimeoutError(message, [0])
            deadline.pause()
        return BootstrapInfo.parse(word)
