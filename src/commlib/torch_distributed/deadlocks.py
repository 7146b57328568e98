"""Finding ranks that wait for each other, because only some have passed CUDA tensors to a call.

Such calls are in different sequences, so the communicators never compare them.
"""

import threading
from contextlib import suppress

import torch.distributed as dist

from commlib.torch_distributed.sequences import Sequences

_SECONDS_BETWEEN_CHECKS = 1.0


class DeadlockDetector:
    """A rank whose main thread is blocked records that in the store, and reads others' records.

    Other threads do not count: while one waits, the main thread may yet make the missing call.
    """

    def __init__(self, sequences: Sequences, store: dist.Store) -> None:
        self._store = store
        self._by_name = {"CPU": sequences.cpu, "CUDA": sequences.cuda}
        comm = sequences.cpu.comm
        # A store may hold the keys of an earlier group of the same name.
        self._rank, self._prefix = comm.rank, f"commlib/{comm.job}/waiting"
        self._published: tuple[str, int] | None = None

    def run(self, stopped: threading.Event) -> None:
        before = None
        # The store may end with rank 0, and PyTorch then logs a stack trace for each use of it.
        with suppress(RuntimeError):
            while not stopped.wait(_SECONDS_BETWEEN_CHECKS):
                now = self._awaited()
                if now is not None and now == before:
                    self._check(*now)
                before = now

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
