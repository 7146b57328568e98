"""The calls that the harness makes. All ranks of a launch get the same ones."""

from __future__ import annotations

import ctypes
import itertools
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from timeit import Timer
from typing import Any

import numpy as np

from ..protocol import ProgramSpec
from ..sharing import share_gpu
from .benchmarks import BENCHMARKS, FRESH, REUSED
from .devices import Arrays, Tensors, count_devices
from .libraries import adapter
from .link import LinkTimer
from .rewriting import RewritingLoop
from .timing import TimingLoop

# Enough in a measurement for their median to ignore one that another process interrupted.
_BATCHES = 10
# With more ranks than cores a pass may cost a time slice. This bounds how late a measurement ends.
_MOST_PASSES = 256
_MOST_SINGLES = 200


def load_library(spec: ProgramSpec) -> str:
    """Return the library's version, or raise if it or the device is missing."""
    if spec.device != "cpu":
        count_devices(spec.device)
    return adapter(spec.library).load(spec)


class Rank:
    _loop: TimingLoop

    def __init__(self, spec: ProgramSpec) -> None:
        self._spec = spec
        if spec.share_gpus:
            share_gpu()
        load_library(spec)
        start = time.perf_counter()
        self._library = library = adapter(spec.library)(spec)
        on_arrays = spec.device == "cpu" and library.takes_arrays
        self._device = Arrays() if on_arrays else Tensors(spec.device, library.local_rank)
        exec(library.calls["barrier"], dict(library.names))
        self._start_up = time.perf_counter() - start
        self._shared = self._device.place(np.zeros(1, np.float32))
        names = {**library.names, "x": library.argument(self._shared.tensor, "float32")}
        self._allreduce_shared = Timer(library.calls["allreduce"], globals=names)
        self._rewriting: RewritingLoop | None = None
        #: The passes in a batch, or 0 before the calibration, and the seconds of one pass in it.
        self._passes, self._pass_seconds = 0, 0.0

    def hello(self) -> dict[str, Any]:
        return {
            "rank": self._library.rank,
            "size": self._library.size,
            "local_rank": self._library.local_rank,
            "host": socket.gethostname(),
            "device": self._device.name,
            "seconds": self._start_up,
        }

    def prepare(
        self, benchmark: str, size: int, dtype: str, host_time: bool, variant: str = ""
    ) -> int:
        """Make the tensors, and return how many elements of a first pass were wrong."""
        library, chosen = self._library, BENCHMARKS[benchmark]
        role = chosen.role(library.rank, library.size, size)
        variant = variant or self._spec.options.get("variant", "")
        self._loop = TimingLoop(
            library, self._device, chosen, role, size, dtype, host_time, variant
        )
        return self._loop.check()

    def warm_up(self, passes: int, seconds: float) -> int:
        """Make `passes` untimed ones, or as many as fit in `seconds`, and return how many.

        A library may do something once for an array that it sees often, such as register it.
        """
        made = 0
        for _ in itertools.islice(self._repeat(seconds), passes):
            self._loop.batch(1)
            made += 1
        return made

    def select(self, buffers: str) -> None:
        """Choose how the next measurements treat the buffers."""
        self._rewriting = None if buffers == REUSED else RewritingLoop(self._loop, buffers == FRESH)
        self._passes = 0

    def measure(self, seconds: float, warmup: int | None, iterations: int | None) -> dict[str, Any]:
        """Time passes for about `seconds`, or `iterations` of them, back to back and singly."""
        if self._rewriting:
            return self._measure_rewritten(self._rewriting, seconds, warmup, iterations)
        loop = self._loop
        if warmup:
            loop.batch(warmup)
        if iterations:
            if warmup is None:
                loop.batch(max(1, iterations // 10))
            return {"seconds": loop.batch(iterations), "singles": loop.singles(iterations)}

        self._passes = passes = self._passes or self._calibrate(loop.batch, seconds / _BATCHES)
        # The other candidates have left the caches cold. In a long pass that does not show.
        if warmup is None and self._pass_seconds < seconds:
            loop.batch(passes)
        batches = [loop.batch(passes) for _ in self._repeat(seconds * 3 / 4)]
        singles: list[float] = []
        for _ in self._repeat(seconds / 4):
            singles += loop.singles(min(passes, _MOST_SINGLES // 4))
            if len(singles) >= _MOST_SINGLES:
                break
        return {"seconds": statistics.median(batches), "singles": singles}

    def verify(self) -> int:
        """Return how many elements were wrong since `select`."""
        # A new check too, since a library may change its path once it has seen a buffer.
        return (self._rewriting or self._loop).check_timed() + self._loop.check()

    def release(self) -> None:
        """Free the tensors."""
        self._rewriting = None
        del self._loop

    def link(self, pairs: list[list[int]], size: int, seconds: float) -> dict[str, float]:
        """Time the link from the first rank of each pair to its second, in all pairs at once."""
        rank = self._library.rank
        for source, target in pairs:
            if rank in (source, target):
                link = LinkTimer(self._library, self._device, source + target - rank, size)
                found = link.send(seconds) if rank == source else {"wrong": link.receive()}
                return {"rank": rank, **found}
        return {"rank": rank}

    def close(self) -> None:
        self._library.close()
        ctypes.CDLL(None).fflush(None)  # UCX's log, which `os._exit` would lose.

    def _measure_rewritten(
        self, loop: RewritingLoop, seconds: float, warmup: int | None, iterations: int | None
    ) -> dict[str, Any]:
        """Alternate batches with and without the call, so that both see the same load."""
        if not (iterations or self._passes):
            self._passes = self._calibrate(loop.batch, seconds / _BATCHES)
        passes = iterations or self._passes
        if warmup is None:
            # A batch must not start with the caches as the other kind left them. In a long pass
            # that does not show.
            warmup = int(bool(iterations) or self._pass_seconds < seconds / 4)

        def timed(batch: Callable[[int], float]) -> float:
            if warmup:
                batch(warmup)
            return batch(passes)

        baseline, gross = [], []
        for _ in self._repeat(0 if iterations else seconds * 3 / 4):
            baseline.append(timed(loop.baseline))
            gross.append(timed(loop.batch))
        return {"seconds": statistics.median(gross), "baseline": statistics.median(baseline)}

    def _calibrate(self, batch: Callable[[int], float], seconds: float) -> int:
        """Return how many passes take about `seconds`."""
        passes = 1
        while True:
            start = time.perf_counter()
            batch(passes)
            taken = self._mean(time.perf_counter() - start)
            self._pass_seconds = taken / passes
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
        self._allreduce_shared.timeit(1)
        self._device.download(self._shared.tensor, self._shared.host)
        return float(self._shared.host[0])
