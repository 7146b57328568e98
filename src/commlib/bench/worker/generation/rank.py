"""The calls that the harness makes. All ranks of a launch get the same ones."""

from __future__ import annotations

import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..collectives.libraries.torch import TorchDistributed
from ..protocol import ProgramSpec
from .llama import Group, Llama
from .shape import VOCABULARY, Shape


def load_library(spec: ProgramSpec) -> str:
    """Return the version of a back end, or that of PyTorch for one process."""
    return TorchDistributed.load(spec) if spec.library else f"PyTorch {torch.__version__}"


class _TimedGroup(Group):
    """The default group of `torch.distributed`. It appends the seconds of each call to `times`."""

    def __init__(self, times: list[float]) -> None:
        self.rank, self.size, self._times = dist.get_rank(), dist.get_world_size(), times

    def all_reduce(self, x: Tensor) -> Tensor:
        start = time.perf_counter()
        dist.all_reduce(x)
        self._times.append(time.perf_counter() - start)
        return x

    def all_gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        start = time.perf_counter()
        dist.all_gather(parts, x)
        self._times.append(time.perf_counter() - start)
        return parts


class Rank:
    def __init__(self, spec: ProgramSpec) -> None:
        self._version = load_library(spec)
        self._calls: list[float] = []
        self._library = TorchDistributed(spec) if spec.library else None
        self._group = _TimedGroup(self._calls) if self._library else Group()
        torch.set_num_threads(spec.options.get("threads", 1))

    def hello(self) -> dict[str, Any]:
        return {"rank": self._group.rank, "size": self._group.size, "version": self._version}

    def build(self, layers: int, width: int, batch: int, prompt: int) -> None:
        self._model = Llama(Shape(layers, width), self._group)
        generator = torch.Generator().manual_seed(1)
        self._prompts = torch.randint(VOCABULARY, (batch, prompt), generator=generator)

    def generate(self, tokens: int) -> dict[str, Any]:
        """Answer the prompts. The token that comes from reading them is not one of `tokens`."""
        with torch.inference_mode():
            self._group.all_reduce(torch.zeros(1))  # The ranks start together.
            steps = self._model.generate(self._prompts, 1 + tokens)
            start = time.perf_counter()
            text = [next(steps)]
            first = time.perf_counter()
            self._calls.clear()
            text += steps
            end = time.perf_counter()
        return {
            "text": torch.stack(text, dim=1).tolist(),
            "prompt_seconds": first - start,
            "seconds": end - first,
            "calls": self._calls,
        }

    def close(self) -> None:
        if self._library:
            self._library.close()
