"""What the benchmark can ask of a rank."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import memory, weights, workload
from .libraries import LIBRARIES
from .protocol import WorkerSpec

_SMALL_BATCHES = 5
_SMALL_CALLS = 20


class Rank:
    def __init__(self, spec: WorkerSpec, folder: Path) -> None:
        self._spec = spec
        self._library = library = LIBRARIES[spec.library](spec, folder)
        if library.size != spec.ranks:
            raise RuntimeError(
                f"the job has {library.size} ranks, not {spec.ranks}: the launcher is another MPI's"
            )
        self.rank = library.rank
        self._trainer = workload.Trainer(
            workload.encoder(spec.layers), self._batches([self.rank]), library.distribute
        )

    def describe(self) -> dict[str, Any]:
        parameters = self._trainer.parameters
        return {
            "version": self._library.version,
            "tensors": len(parameters),
            "bytes": sum(p.numel() * p.element_size() for p in parameters),
        }

    def save_reference(self, path: str) -> None:
        if self.rank == 0:
            whole = self._batches(list(range(self._spec.ranks)))
            weights.save_reference(
                workload.Trainer(workload.encoder(self._spec.layers), whole), path
            )

    def weight_error(self, path: str) -> float:
        return weights.error(self._trainer, path)

    def checksum(self) -> int:
        return weights.checksum(self._trainer)

    def time_step(self, steps: int) -> float:
        return self._median_time(lambda: self._trainer.train(1), steps)

    def time_small_allreduce(self) -> float:
        allreduce = self._library.hvd.allreduce
        x = torch.full((2,), float(self.rank), device=self._library.device)

        def batch() -> None:
            for _ in range(_SMALL_CALLS):
                allreduce(x, name="small")

        seconds = self._median_time(batch, _SMALL_BATCHES) / _SMALL_CALLS
        mean = allreduce(x, name="small")
        if not torch.allclose(mean, torch.full_like(x, (self._spec.ranks - 1) / 2)):
            raise ArithmeticError(f"the mean of the ranks' numbers came out as {mean.tolist()}")
        return seconds

    def held_memory(self) -> int:
        """Return the bytes held after a backward pass or after the update, whichever is more."""
        held = torch.cuda.memory_allocated if self._spec.device == "cuda" else memory.host_bytes
        memory.use_small_pages()
        self._trainer.backward()
        before = held()
        self._trainer.update()
        return int(max(before, held()))

    def switch_to_tiny_model(self) -> None:
        # The encoder stays: were it freed, a leak could fill its place unseen.
        self._encoder = self._trainer
        data = workload.batches([self.rank], (1, workload.TINY_WIDTH), self._library.device)
        self._trainer = workload.Trainer(workload.tiny(), data, self._library.distribute)

    def memory_after(self, steps: int) -> int:
        """Train, and return the bytes then held on the host and the device together."""
        self._trainer.train(steps)
        return memory.host_bytes() + int(torch.cuda.memory_allocated())

    def _batches(self, ranks: list[int]) -> list[Any]:
        shape = (self._spec.batch, workload.TOKENS, workload.WIDTH)
        return workload.batches(ranks, shape, self._library.device)

    def _median_time(self, action: Callable[[], None], repeats: int) -> float:
        times = []
        # The first time is dropped: it brings the ranks into step, and refills the caches.
        for _ in range(1 + repeats):
            start = time.perf_counter()
            action()
            if self._spec.device == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])
