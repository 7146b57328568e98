"""What a rank can be asked. All ranks of a launch get the same requests."""

import ctypes
import socket
import statistics
import time
from collections.abc import Iterator
from timeit import Timer
from typing import Any

import numpy as np

from .benchmarks import BENCHMARKS
from .devices import Arrays, Tensors, count_devices
from .libraries import adapter
from .link import Link
from .protocol import Job, MissingError
from .sharing import share_gpu
from .trial import Trial

# Enough in a turn for their median to pass over one that another process interrupted.
_BATCHES = 10
# On a crowded host each pass may cost a time slice, so this bounds how late a turn can end.
_MOST_PASSES = 256
_MOST_SINGLES = 200


def examine(job: Job) -> str:
    """Return the library's version, or raise if it or the device is missing."""
    if job.device != "cpu":
        count_devices(job.device)
    return adapter(job.library).load(job)


class Rank:
    _trial: Trial

    def __init__(self, job: Job) -> None:
        self._job = job
        if job.share_gpus:
            share_gpu()
        examine(job)
        start = time.perf_counter()
        self._library = library = adapter(job.library)(job)
        on_arrays = job.device == "cpu" and library.takes_arrays
        self._device = Arrays() if on_arrays else Tensors(job.device, library.local_rank)
        exec(library.calls["barrier"], dict(library.names))
        self._start_up = time.perf_counter() - start
        self._shared = self._device.place(np.zeros(1, np.float32))
        names = {**library.names, "x": library.argument(self._shared.tensor, "float32")}
        self._share = Timer(library.calls["allreduce"], globals=names)
        self._passes, self._is_short = 0, True

    def hello(self) -> dict[str, Any]:
        return {
            "rank": self._library.rank,
            "size": self._library.size,
            "local_rank": self._library.local_rank,
            "host": socket.gethostname(),
            "device": self._device.name,
            "seconds": self._start_up,
        }

    def prepare(self, benchmark: str, size: int) -> int:
        """Make the tensors, and return how many elements of a first pass were wrong."""
        library, chosen = self._library, BENCHMARKS[benchmark]
        seat = chosen.seat(library.rank, library.size, size)
        self._trial = Trial(self._job, library, self._device, chosen, seat, size)
        self._passes = 0
        return self._trial.check()

    def turn(self, seconds: float, warmup: int | None, iterations: int | None) -> dict[str, Any]:
        """Time passes for about `seconds`, or `iterations` of them, back to back and singly."""
        trial = self._trial
        if warmup:
            trial.batch(warmup)
        if iterations:
            if warmup is None:
                trial.batch(max(1, iterations // 10))
            return {"seconds": trial.batch(iterations), "singles": trial.singles(iterations)}

        self._passes = passes = self._passes or self._calibrate(seconds / _BATCHES)
        # Caches are cold after the others' turns. That is lost in a pass that outlasts the turn.
        if warmup is None and self._is_short:
            trial.batch(passes)
        batches = [trial.batch(passes) for _ in self._repeat(seconds * 3 / 4)]
        singles: list[float] = []
        for _ in self._repeat(seconds / 4):
            singles += trial.singles(min(passes, _MOST_SINGLES // 4))
            if len(singles) >= _MOST_SINGLES:
                break
        return {"seconds": statistics.median(batches), "singles": singles}

    def finish(self) -> int:
        """Free the tensors, and return how many elements were wrong since `prepare`."""
        # A new check too, since a library may change its path once it has seen a buffer.
        wrong = self._trial.check_timed() + self._trial.check()
        del self._trial
        return wrong

    def link(self, pairs: list[list[int]], size: int, seconds: float) -> dict[str, float]:
        """Time the way from the first rank of each pair to its second, in all pairs at once."""
        rank = self._library.rank
        for source, target in pairs:
            if rank in (source, target):
                link = Link(self._library, self._device, source + target - rank, size)
                found = link.drive(seconds) if rank == source else {"wrong": link.follow()}
                return {"rank": rank, **found}
        return {"rank": rank}

    def close(self) -> None:
        self._library.close()
        ctypes.CDLL(None).fflush(None)  # UCX's log, which `os._exit` would lose.

    def _calibrate(self, seconds: float) -> int:
        """Return how many passes take about `seconds`."""
        passes = 1
        while True:
            start = time.perf_counter()
            self._trial.batch(passes)
            taken = self._mean(time.perf_counter() - start)
            self._is_short = taken / passes < seconds * _BATCHES
            if taken > seconds / 2 or passes >= _MOST_PASSES:
                return passes
            passes *= 2

    def _repeat(self, seconds: float) -> Iterator[None]:
        """Yield at least once, and equally often on all ranks."""
        start = time.perf_counter()
        yield
        while self._mean(time.perf_counter() - start) < seconds:
            yield

    def _mean(self, value: float) -> float:
        """Return the mean over the ranks, on which all can base the same decision."""
        self._shared.host[0] = value / self._library.size
        self._device.upload(self._shared)
        self._share.timeit(1)
        self._device.download(self._shared.tensor, self._shared.host)
        return float(self._shared.host[0])


class Server:
    """Turns a request into a reply. The library starts with the first."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._rank: Rank | None = None

    def answer(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            self._rank = self._rank or Rank(self._job)
            return {"value": getattr(self._rank, method)(**arguments)}
        except MissingError as error:
            return {"missing": str(error)}
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}

    def close(self) -> None:
        if self._rank:
            self.answer("close", {})
