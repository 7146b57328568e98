"""The calls that the harness makes. All ranks of a launch get the same ones."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from ..collectives.devices import count_devices
from ..protocol import ProgramSpec
from . import memory, models, weights
from .libraries import LIBRARIES

_SMALL_BATCHES = 5
_SMALL_CALLS = 20


def load_library(spec: ProgramSpec) -> str:
    """Return the library's version, or raise if it or the device is missing."""
    if spec.device != "cpu":
        count_devices(spec.device)
    return LIBRARIES[spec.library].load()


class Rank:
    def __init__(self, spec: ProgramSpec) -> None:
        self._spec = spec
        self._version = LIBRARIES[spec.library].load()
        self._library = LIBRARIES[spec.library](spec)
        self.rank, self.size = self._library.rank, self._library.size

    def hello(self) -> dict[str, Any]:
        return {"rank": self.rank, "size": self.size, "version": self._version}

    def build(self, layers: int, batch: int) -> list[int]:
        """Make the encoder and its data, and return the bytes of each of its tensors."""
        self._layers, self._batch = layers, batch
        self._trainer = models.Trainer(
            models.encoder(layers), self._batches([self.rank]), self._library.distribute
        )
        return [each.numel() * each.element_size() for each in self._trainer.parameters]

    def save_reference(self, path: str) -> None:
        if self.rank == 0:
            whole = self._batches(list(range(self.size)))
            weights.save_reference(models.Trainer(models.encoder(self._layers), whole), path)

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
        if not torch.allclose(mean, torch.full_like(x, (self.size - 1) / 2)):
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
        data = models.batches([self.rank], (1, models.TINY_WIDTH), self._library.device)
        self._trainer = models.Trainer(models.tiny(), data, self._library.distribute)

    def memory_after(self, steps: int) -> int:
        """Train, and return the bytes then held on the host and the device together."""
        self._trainer.train(steps)
        return memory.host_bytes() + int(torch.cuda.memory_allocated())

    def close(self) -> None:
        pass

    def _batches(self, ranks: list[int]) -> list[Any]:
        shape = (self._batch, models.TOKENS, models.WIDTH)
        return models.batches(ranks, shape, self._library.device)

    def _median_time(self, action: Callable[[], None], repeats: int) -> float:
        times = []
        # The first time is dropped: it synchronizes the ranks, and refills the caches.
        for _ in range(1 + repeats):
            start = time.perf_counter()
            action()
            if self._spec.device == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])
