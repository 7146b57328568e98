"""Finding ranks that wait for each other, because only some have passed CUDA tensors to a call.

Such calls are in different sequences, so the communicators never compare them.
"""

import threading
import time

import torch.distributed as dist

from commlib.torch_distributed.sequences import Sequences

_SECONDS_BETWEEN_CHECKS = 1.0
_SECONDS_TO_END = 2.0


class DeadlockDetector:
    """A rank whose main thread is blocked records that in the store, and reads others' records.

    Other threads do not count: while one waits, the main thread may yet make the missing call.
    """

    def __init__(self, sequences: Sequences, store: dist.Store) -> None:
        self._store = store
        self._by_name = {"CPU": sequences.cpu, "CUDA": sequences.cuda}
        comm = sequences.cpu.comm
        # A store may hold the keys of an earlier group of the same name.
        self._prefix = f"commlib/{comm.job}/waiting"
        self._rank = dist.get_rank() if dist.is_initialized() else comm.rank  # the global one
        self._published: tuple[str, int] | None = None
        self._before: tuple[str, int] | None = None
        self._polling = threading.RLock()
        self._is_stopped = False

    def start(self) -> None:
        _poller.add(self)

    def stop(self) -> None:
        """Wait for a poll to end: one that is inside PyTorch as Python exits aborts the process."""
        self._is_stopped = True
        _poller.discard(self)
        if self._polling.acquire(timeout=_SECONDS_TO_END):
            self._polling.release()

    def poll(self) -> None:
        with self._polling:
            before, self._before = self._before, self._awaited()
            if before is not None and before == self._before and not self._is_stopped:
                try:
                    self._check(*before)
                except RuntimeError:
                    # The store may end with rank 0, and PyTorch then logs each use of it.
                    self.stop()

    def _awaited(self) -> tuple[str, int] | None:
        for name, sequence in self._by_name.items():
            if number := sequence.awaited.get(threading.main_thread().ident or 0):
                return name, number
        return None

    def _check(self, name: str, number: int) -> None:
        other_name = "CUDA" if name == "CPU" else "CPU"
        other, key = self._by_name[other_name], f"{self._prefix}/{other_name}"
        if self._published != (name, number):
            self._store.set(f"{self._prefix}/{name}", f"{self._rank} {number} {other.count}")
            self._published = name, number
        if not self._store.check([key]):
            return
        rank, awaited, begun = map(int, self._store.get(key).split())
        # It cannot have left a call that this rank has not begun, so its record is up to date.
        if awaited > other.count and begun < number:
            # The main thread then breaks the other sequence, which wakes that rank.
            self._by_name[name].comm._break(
                f"rank {self._rank} waits in a collective on {name} tensors, and rank {rank} in "
                f"one on {other_name} tensors: pass the same kind of tensor on all ranks\n"
                "The process group is broken: destroy it."
            )


class _Poller:
    """One thread polls the detectors of all groups, for as long as there are any."""

    def __init__(self) -> None:
        self._detectors: set[DeadlockDetector] = set()
        self._lock = threading.RLock()  # the garbage collector may close a group at any time
        self._is_running = False

    def add(self, detector: DeadlockDetector) -> None:
        with self._lock:
            self._detectors.add(detector)
            if not self._is_running:
                threading.Thread(target=self._run, name="commlib-deadlock", daemon=True).start()
                self._is_running = True

    def discard(self, detector: DeadlockDetector) -> None:
        with self._lock:
            self._detectors.discard(detector)

    def _run(self) -> None:
        while self._poll_all():
            time.sleep(_SECONDS_BETWEEN_CHECKS)

    def _poll_all(self) -> bool:
        with self._lock:
            detectors = list(self._detectors)
            self._is_running = bool(detectors)
        for detector in detectors:
            detector.poll()
        return bool(detectors)


_poller = _Poller()
