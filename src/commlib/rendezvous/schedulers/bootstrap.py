"""Rendezvous at rank 0, which publishes its address through PMI or PMIx.

Others may read those channels, so no secret passes there. Each rank posts a public key, and its
connection to rank 0 proves the key that only those two can compute. The channels carry nothing
else, because their own barriers would not say which ranks are missing.
"""

import atexit
import functools
import ipaddress
import os
import socket
from contextlib import suppress
from typing import NamedTuple, Protocol, Self

from commlib._rpc import Endpoint, keys
from commlib._rpc.handshake import NamedKey
from commlib.errors import CommError, CommTimeoutError
from commlib.rendezvous import interfaces, network
from commlib.rendezvous.client import RendezvousClient, ServerKind, closed_on_error
from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.network import LOOPBACK
from commlib.rendezvous.protocol import Hello
from commlib.rendezvous.routes import MAX_OFFERED
from commlib.rendezvous.server import RendezvousServer
from commlib.rendezvous.single import SingleRank
from commlib.rendezvous.waiting import InitDeadline
from commlib.settings import Settings

_VERSION = "2"


class BootstrapStore(Protocol):
    """A launcher's key-value store, in which each rank posts one word for the others to read."""

    rank: int
    size: int

    def post(self, word: str) -> None: ...

    def read(self, rank: int) -> str | None:
        """Return a rank's word, or None if it is not there yet."""

    def release(self) -> None:
        """Nothing more will be posted or read."""


class BootstrapInfo(NamedTuple):
    """Rank 0's word. That of any other rank is its public key, in hex."""

    public_key: bytes
    has_secret: bool
    """Whether the user has set one, which all ranks must then have."""
    port: int
    addresses: tuple[str, ...]

    def __str__(self) -> str:
        # PMI-1 allows no space or equals sign, and 1,024 bytes to a line.
        fields = (_VERSION, self.public_key.hex(), int(self.has_secret), self.port, *self.addresses)
        return ",".join(map(str, fields))

    @classmethod
    def parse(cls, word: str) -> Self:
        with suppress(ValueError):
            version, key, has_secret, port, *listed = word.split(",")
            addresses = tuple(str(ipaddress.ip_address(each)) for each in listed)
            if version == _VERSION and addresses and 0 < int(port) < 2**16:
                return cls(bytes.fromhex(key), has_secret == "1", int(port), addresses)
        raise CommError("what rank 0 posted is malformed: does it run this version of commlib?")


class Bootstrap:
    """Finds rank 0 once, and uses that address for every `init` of this process."""

    def __init__(self, store: BootstrapStore, *, one_host: bool) -> None:
        self._store = store
        self._one_host = one_host
        self._pair = keys.KeyPair()
        self._has_posted = False
        self._shared_keys: dict[int, bytes] = {}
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
        key = b""
        if rank:
            if self._info.has_secret and not settings.secret:
                raise CommError(
                    f"wrong secret: rank 0 has COMMLIB_SECRET, and rank {rank} on "
                    f"{socket.gethostname()} has none. Unset it: under mpirun and srun, the ranks "
                    "agree on a secret by themselves."
                )
            shared = self._pair.shared_key(self._info.public_key)
            key = NamedKey(_with_secret(shared, settings), str(rank))
        with closed_on_error(RendezvousClient(Hello(rank, size), key, settings)) as client:
            if self._listener is not None:
                lookup = functools.partial(self._key_of, settings)
                client.serve(RendezvousServer(self._listener.dup(), lookup, size))
            else:
                endpoints = [Endpoint(each, self._info.port) for each in self._info.addresses]
                client.connect(endpoints, ServerKind.ANNOUNCED, deadline)
        self._store.release()
        return client

    def _key_of(self, settings: Settings, name: str) -> bytes | None:
        """Rank 0's `KeyLookup`. Its server's thread is the only one that uses the store then."""
        if not (name.isdecimal() and 0 < (rank := int(name)) < self._store.size):
            raise ConnectionError("not a rank")
        if rank not in self._shared_keys:
            if (word := self._store.read(rank)) is None:
                return None
            self._shared_keys[rank] = self._pair.shared_key(bytes.fromhex(word))
        return _with_secret(self._shared_keys[rank], settings)

    def _publish(self, settings: Settings) -> BootstrapInfo:
        found = [] if self._one_host else interfaces.candidates(settings.interface)
        addresses = tuple(local.address for local in found[:MAX_OFFERED]) or (LOOPBACK,)
        listener = network.listen_for_hosts(addresses, settings.ports)
        port = listener.getsockname()[1]
        info = BootstrapInfo(self._pair.public, bool(settings.secret), port, addresses)
        try:
            self._store.post(str(info))
        except BaseException:
            listener.close()
            raise
        self._listener = listener
        atexit.register(listener.close)
        return info

    def _await(self, deadline: InitDeadline) -> BootstrapInfo:
        if not self._has_posted:
            self._store.post(self._pair.public.hex())
            self._has_posted = True
        while (word := self._store.read(0)) is None:
            if deadline.warning_due():
                deadline.warn(self._store.rank, "rank 0")
            if deadline.expired:
                message = f"rank 0 did not reach init within {deadline.timeout:g} s"
                raise CommTimeoutError(message, [0])
            deadline.pause()
        return BootstrapInfo.parse(word)


def _with_secret(key: bytes, settings: Settings) -> bytes:
    return keys.derive(key, b"secret", os.fsencode(settings.secret or ""))
