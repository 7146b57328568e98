"""Rendezvous through a `torch.distributed` store, such as torchrun's."""

import functools
import os
from contextlib import closing, suppress
from typing import Protocol

from commlib._rpc import Endpoint, dial
from commlib._rpc.message import encode
from commlib._util.text import name_ranks
from commlib.errors import CommError, CommTimeoutError
from commlib.rendezvous import exit_report, variables
from commlib.rendezvous.external import ExternalRendezvous
from commlib.rendezvous.interface import Rendezvous, unpack
from commlib.rendezvous.protocol import Parts
from commlib.rendezvous.secret import job_key
from commlib.rendezvous.single import SingleRank
from commlib.rendezvous.waiting import InitDeadline
from commlib.settings import Settings

_SESSION = "commlib/session"
_RESULT = "all"


class Store(Protocol):
    def set(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...
    def delete_key(self, key: str, /) -> bool: ...


def from_store(store: Store, rank: int, size: int, settings: Settings) -> Rendezvous:
    """Join the ranks that share `store`. It may hold the keys of earlier calls of `init`."""
    if size == 1:
        return SingleRank()
    if endpoints := variables.launcher_endpoints():
        _arrange_exit_report(endpoints, job_key(settings))
    return ExternalRendezvous(
        rank, size, _Exchange(store, rank, size, settings).allgather, settings
    )


@functools.cache
def _arrange_exit_report(endpoints: tuple[Endpoint, ...], key: bytes) -> None:
    """`commlib run` started this process, and needs its exit report."""
    with suppress(OSError, CommError), closing(dial(endpoints, key)) as channel:
        server = Endpoint(*channel.socket.getpeername()[:2])
        exit_report.send_at_exit(variables.rank_and_size()[0], server, key)


class _Exchange:
    """Allgathers in which rank 0 collects the parts, so that the store serves O(n) requests.

    A store outlives an `init`, and torchrun's even a restart of the ranks. So rank 0 names a new
    session for each `init`, and a rank accepts only a result that holds its own nonce.
    """

    def __init__(self, store: Store, rank: int, size: int, settings: Settings) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._settings = settings
        self._nonce = os.urandom(16)
        self._session = self._nonce.hex() if rank == 0 else ""
        self._round = 0

    def allgather(self, data: bytes) -> list[bytes]:
        deadline = InitDeadline(self._settings)
        try:
            parts = (self._follow if self._rank else self._lead)(self._nonce + data, deadline)
        except CommError:
            raise
        except RuntimeError as error:
            raise CommError(f"the store failed during init: {error}") from error
        self._round += 1
        return [part[len(self._nonce) :] for part in parts]

    def _lead(self, part: bytes, deadline: InitDeadline) -> list[bytes]:
        keys = [self._key(rank) for rank in range(self._size)]
        self._store.set(keys[0], part)
        if self._round == 0:
            self._store.set(_SESSION, self._session.encode())
        while not self._store.check(keys):
            self._pause(deadline)
        parts = [self._store.get(key) for key in keys]
        self._store.set(self._key(_RESULT), encode(Parts(parts)))
        if self._round:
            # Everyone has read the round before, and the first one may hold the secret.
            with suppress(RuntimeError):  # A store need not be able to delete.
                for name in (*range(self._size), _RESULT):
                    self._store.delete_key(self._key(name, rounds_ago=1))
        return parts

    def _follow(self, part: bytes, deadline: InitDeadline) -> list[bytes]:
        posted = ""
        while True:
            if self._round == 0:
                self._session = self._read(_SESSION).decode()
            if self._session != posted:
                self._store.set(self._key(self._rank), part)
                posted = self._session
            result = self._read(self._key(_RESULT))
            if result and part in (parts := unpack(Parts, result).parts):
                return parts
            self._pause(deadline)

    def _pause(self, deadline: InitDeadline) -> None:
        if deadline.warning_due():
            deadline.warn(self._rank, name_ranks(self._missing()))
        if deadline.expired:
            missing, verb = self._missing(), "go on with" if self._round else "reach"
            raise CommTimeoutError(
                f"{name_ranks(missing)} did not {verb} init within {deadline.timeout:g} s", missing
            )
        deadline.pause()

    def _missing(self) -> list[int]:
        absent = [rank for rank in range(self._size) if not self._store.check([self._key(rank)])]
        # Without rank 0 the others have no session to write to.
        return absent if absent and 0 not in absent else [0]

    def _key(self, name: int | str, rounds_ago: int = 0) -> str:
        return f"commlib/{self._session}/{self._round - rounds_ago}/{name}"

    def _read(self, key: str) -> bytes:
        # A bare get would wait, and ignore our timeout.
        return self._store.get(key) if self._store.check([key]) else b""
