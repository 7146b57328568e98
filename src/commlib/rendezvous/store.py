"""Rendezvous through a `torch.distributed` store, such as torchrun's.

Whoever reaches a store can read and write it. So only addresses and settings pass through it, and
a rank believes nothing there that is not authenticated with the job's key.
"""

import dataclasses
import functools
import hmac
import os
from contextlib import closing, suppress
from typing import Protocol

from commlib._rpc import Endpoint, Message, dial, keys
from commlib._rpc.message import encode
from commlib._util.deadline import Deadline
from commlib._util.text import name_ranks
from commlib.errors import CommError, CommTimeoutError
from commlib.rendezvous import exit_report, schedulers, variables
from commlib.rendezvous.external import ExternalRendezvous
from commlib.rendezvous.interface import Rendezvous, unpack
from commlib.rendezvous.secret import how_to_share, job_key
from commlib.rendezvous.single import SingleRank
from commlib.rendezvous.waiting import InitDeadline
from commlib.settings import Settings

_SESSION = "commlib/session"
_RESULT = "all"
_NONCE_SIZE = 16
_SECONDS_FOR_READERS = 2.0
# All ranks have reached init by the time that they turn to their launcher.
_SECONDS_FOR_TASKS = 60.0


class Store(Protocol):
    def set(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...
    def delete_key(self, key: str, /) -> bool: ...


def from_store(
    store: Store, rank: int, size: int, settings: Settings, run_id: str | None = None
) -> Rendezvous:
    """Join the ranks that share `store`. It may hold the keys of earlier calls of `init`.

    `run_id` is torchrun's name for the job, if the store is torchrun's. It keeps apart two jobs
    that have one key, even if someone copies values between their stores.

    Ranks whose key files differ join through mpirun or srun instead, if they are exactly its tasks.
    """
    if size == 1:
        return SingleRank()
    if endpoints := variables.launcher_endpoints():
        _arrange_exit_report(endpoints, job_key(settings))
    exchange = _Exchange(store, rank, size, settings)
    try:
        secret = exchange.agree_on_secret(run_id)
    except _TasksDifferInKey as refusal:
        timeout = min(settings.timeout, _SECONDS_FOR_TASKS)
        try:
            return schedulers.join_tasks(dataclasses.replace(settings, timeout=timeout))
        except CommError as error:
            raise CommError(str(refusal)) from error
    return ExternalRendezvous(rank, size, exchange.allgather, secret, settings)


@functools.cache
def _arrange_exit_report(endpoints: tuple[Endpoint, ...], key: bytes) -> None:
    """`commlib run` started this process, and needs its exit report."""
    with suppress(OSError, CommError), closing(dial(endpoints, key)) as channel:
        server = Endpoint(*channel.socket.getpeername()[:2])
        exit_report.send_at_exit(variables.rank_and_size()[0], server, key)


class _TasksDifferInKey(CommError):
    """The ranks have different key files, and each is the launcher's task of the same number."""


class _Result(Message):
    """From rank 0, at the end of a round."""

    parts: list[bytes]
    unproven: list[int]
    """The ranks whose parts had a wrong tag."""


class _Exchange:
    """Allgathers in which rank 0 collects the parts, so that the store serves O(n) requests.

    A store outlives an `init`, and torchrun's even a restart of the ranks. So rank 0 names a new
    session for each `init`, and a rank accepts only a result that holds its own nonce. Each part
    and result ends in a tag, which ties it to the job's key, the session, the round and its writer.
    """

    def __init__(self, store: Store, rank: int, size: int, settings: Settings) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._settings = settings
        self._job_key = job_key(settings)
        self._nonce = os.urandom(_NONCE_SIZE)
        self._session = self._nonce if rank == 0 else b""
        self._round = 0

    def agree_on_secret(self, run_id: str | None) -> bytes:
        """Wait until all ranks have proved the job's key, and return a secret for this `init`."""
        run_ids = self.allgather(os.fsencode(run_id or ""))
        if len(named := sorted(set(run_ids) - {b""})) > 1:
            self._await_readers()
            jobs = "; ".join(
                f"{name_ranks([rank for rank, each in enumerate(run_ids) if each == name])} "
                f"of {os.fsdecode(name)!r}"
                for name in named
            )
            raise CommError(
                f"the ranks in PyTorch's store differ in TORCHELASTIC_RUN_ID ({jobs}). Either "
                "several torchrun jobs use this store, or someone has mixed up their stores."
            )
        return keys.derive(self._job_key, b"core", self._session)

    def allgather(self, data: bytes) -> list[bytes]:
        deadline = InitDeadline(self._settings)
        try:
            result = (self._follow if self._rank else self._lead)(self._nonce + data, deadline)
        except CommError:
            raise
        except RuntimeError as error:
            raise CommError(f"the store failed during init: {error}") from error
        if result is None or result.unproven:
            raise self._refusal(result.unproven if result else [self._rank])
        self._round += 1
        return [part[_NONCE_SIZE:] for part in result.parts]

    def _lead(self, part: bytes, deadline: InitDeadline) -> _Result:
        names = [self._key(rank) for rank in range(self._size)]
        self._write(0, part)
        if self._round == 0:
            self._store.set(_SESSION, self._session)
        while not self._store.check(names):
            self._pause(deadline)
        written = [self._store.get(name) for name in names]
        unproven = [rank for rank, value in enumerate(written) if not self._is_proven(rank, value)]
        # A rank must find its nonce in a refusal too. Nothing more of an unproven part goes on.
        parts = [value[:_NONCE_SIZE] if unproven else value[: -keys.KEY_SIZE] for value in written]
        result = _Result(parts, unproven)
        self._write(_RESULT, encode(result))
        if self._round:
            with suppress(RuntimeError):  # A store need not be able to delete.
                for name in (*range(self._size), _RESULT):
                    self._store.delete_key(self._key(name, rounds_ago=1))
        return result

    def _follow(self, part: bytes, deadline: InitDeadline) -> _Result | None:
        """Return the round's result, or None if its tag is wrong."""
        posted = b""
        while True:
            if self._round == 0:
                self._session = self._read(_SESSION)[:_NONCE_SIZE]
            if self._session != posted:
                self._write(self._rank, part)
                posted = self._session
            value = self._read(self._key(_RESULT))
            # After the first round, the session is known to be new.
            if value and (self._round or self._nonce in value):
                if not self._is_proven(_RESULT, value):
                    return None
                result = unpack(_Result, value[: -keys.KEY_SIZE])
                return result if result.unproven or part in result.parts else None
            self._pause(deadline)

    def _write(self, writer: int | str, data: bytes) -> None:
        self._store.set(self._key(writer), data + self._tag(writer, data))

    def _is_proven(self, writer: int | str, value: bytes) -> bool:
        data, tag = value[: -keys.KEY_SIZE], value[-keys.KEY_SIZE :]
        return hmac.compare_digest(tag, self._tag(writer, data))

    def _tag(self, writer: int | str, data: bytes) -> bytes:
        return keys.derive(
            self._job_key, b"store", f"{self._key(writer)}/{self._size}".encode(), data
        )

    def _await_readers(self, seconds: float = _SECONDS_FOR_READERS) -> None:
        """Let every rank learn why `init` fails. The first exit of a rank may end the store."""
        names = [self._key(f"{rank} has read") for rank in range(self._size)]
        deadline = Deadline(seconds)
        with suppress(RuntimeError):
            self._store.set(names[self._rank], b"yes")
            while not (self._store.check(names) or deadline.expired):
                deadline.pause()

    def _refusal(self, ranks: list[int]) -> CommError:
        if self._round or 0 in ranks:
            self._await_readers()
            return CommError(
                f"the data of {name_ranks(ranks)} was altered in PyTorch's store, or on the way "
                "to or from it, during init"
            )
        advice = how_to_share(self._settings, is_wrong_here=self._rank in ranks)
        kind = _TasksDifferInKey if self._are_all_tasks() else CommError
        return kind(f"wrong secret: that of {name_ranks(ranks)} is not rank 0's. {advice}")

    def _are_all_tasks(self) -> bool:
        """Wait for the readers, and tell whether all ranks can turn to mpirun or srun.

        The answer is unproven. That is safe, since the launcher admits only its own tasks.
        """
        if self._settings.secret is not None or not schedulers.is_task(self._rank, self._size):
            self._await_readers()
            return False
        names = [self._key(f"{rank} is a task") for rank in range(self._size)]
        with suppress(RuntimeError):
            self._store.set(names[self._rank], b"yes")
            self._await_readers(min(self._settings.timeout, _SECONDS_FOR_TASKS))
            return self._store.check(names)
        return False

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
        return f"commlib/{self._session.hex()}/{self._round - rounds_ago}/{name}"

    def _read(self, key: str) -> bytes:
        # A bare get would wait, and ignore our timeout.
        return self._store.get(key) if self._store.check([key]) else b""
