"""Caches the external back ends, and aborts their calls when a rank fails."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from commlib import _core
from commlib.communicator.backends.interface import Backend, BackendConfig, Poll
from commlib.errors import CommError, CommTimeoutError, PeerLostError

_TAG = _core.LIBRARY_TAG
_BROKEN = "\nThe communicator is broken: shrink or close it."
# A transfer is polled without pause for this long, and then after this share of the time so far.
_SPIN, _POLL_FRACTION, _LONGEST_POLL = 2e-3, 1 / 64, 0.01
_PROBE_EVERY = 0.25
# A back end may notice a death before the core can name the rank.
_FAILURE_DELAY = 2.0


class BackendCache:
    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self._backends: dict[str, Backend] = {}
        self._in_use = threading.RLock()
        self._pid = os.getpid()

    def run(
        self, comm: _core.Communicator, kind: str, steps: Callable[[Backend], Iterator[Poll]]
    ) -> None:
        """Run an agreed call on the back end for a kind of device, or break the communicator."""
        name = "MPI" if self._is_mpi(kind) else f"PyTorch's back end for {kind}"
        poll = None
        with self._in_use:
            try:
                try:
                    for poll in steps(self._backend(comm, kind)):
                        self._await(comm, poll, name)
                except CommError:
                    raise
                except Exception as error:
                    _raise_if_broken(comm, _FAILURE_DELAY)
                    raise CommError(f"{name} failed: {error}{_BROKEN}") from error
            except BaseException as error:
                # Or the others would wait for this rank inside the back end.
                if not isinstance(error, PeerLostError):
                    comm._break(str(error) or f"{type(error).__name__} inside a call{_BROKEN}")
                if backend := self._backends.pop(kind, None):
                    backend.close(poll)
                raise

    def close(self) -> None:
        """Call it after the core's `close`, which ends any wait here."""
        # A forked child has no thread that would release the lock, and owns no back end.
        if os.getpid() != self._pid:
            return
        with self._in_use:
            while self._backends:
                self._backends.popitem()[1].close(None)

    def _is_mpi(self, kind: str) -> bool:
        return kind == "cpu" and self._config.backend == "mpi"

    def _backend(self, comm: _core.Communicator, kind: str) -> Backend:
        if kind not in self._backends:
            if self._is_mpi(kind):
                from commlib.communicator.backends.mpi_backend import MpiBackend

                self._backends[kind] = MpiBackend(lambda data: _allgather(comm, data))
            else:
                from commlib.communicator.backends.torch_backend import TorchBackend

                self._backends[kind] = TorchBackend(
                    kind, comm.rank, lambda data: _allgather(comm, data), self._config
                )
        return self._backends[kind]

    def _await(self, comm: _core.Communicator, poll: Poll, name: str) -> None:
        start = probed = time.monotonic()
        while True:
            now = time.monotonic()  # before the poll, which is then the last look at the data
            if poll():
                return
            if now - start < _SPIN:
                os.sched_yield()
                continue
            if now - probed > _PROBE_EVERY:
                probed = now
                _raise_if_broken(comm, 0)
            if now - start > self._config.timeout:
                raise CommTimeoutError(
                    f"{name} has not finished a call that all ranks entered {now - start:.0f} s "
                    f"ago{_BROKEN} COMMLIB_TIMEOUT sets the limit."
                )
            # MPI moves data only while it is polled.
            time.sleep(0 if name == "MPI" else min((now - start) * _POLL_FRACTION, _LONGEST_POLL))


def _raise_if_broken(comm: _core.Communicator, seconds: float) -> None:
    """A message to oneself fails on a broken communicator, and does not count as a collective."""
    deadline, note = time.monotonic() + seconds, np.zeros(1, np.uint8)
    while True:
        try:
            _core.Communicator.send(comm, note, comm.rank, _TAG)
            _core.Communicator.recv(comm, note, comm.rank, _TAG)
        except CommError as error:
            if error.reason:  # The message names this probe, and not the caller's call.
                error.args = (f"{error.reason}, so the call cannot finish{_BROKEN}",)
            raise
        if time.monotonic() >= deadline:
            return
        time.sleep(_PROBE_EVERY)


def _allgather(comm: _core.Communicator, data: bytes) -> list[bytes]:
    """An allgather made of messages, since later collectives may have their numbers already."""

    def send(text: bytes, rank: int) -> None:
        _core.Communicator.send(comm, np.array([len(text)]), rank, _TAG)
        _core.Communicator.send(comm, np.frombuffer(text, np.uint8), rank, _TAG)

    def receive(rank: int) -> bytes:
        [length] = _core.Communicator.recv(comm, np.array([0]), rank, _TAG)
        return _core.Communicator.recv(comm, np.empty(length, np.uint8), rank, _TAG).tobytes()

    if comm.rank:
        send(data, 0)
        return [bytes.fromhex(part) for part in json.loads(receive(0))]
    parts = [data, *map(receive, range(1, comm.size))]
    for rank in range(1, comm.size):
        send(json.dumps([part.hex() for part in parts]).encode(), rank)
    return parts
