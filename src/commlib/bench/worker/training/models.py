"""The models, their data and the training step, the same in every release of PyTorch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

WIDTH = 256
TOKENS = 8
TINY_WIDTH = 8

_BATCHES = 8
_LEARNING_RATE = 0.05


def encoder(layers: int) -> Any:
    """Return a Transformer encoder with 12 tensors and 3.16 MB in each layer."""
    # At ReLU's corner, a rounding error could change a gradient by more than the check allows.
    layer = torch.nn.TransformerEncoderLayer(
        WIDTH, 4, 4 * WIDTH, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
    )
    return _seeded(torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False))


def tiny() -> Any:
    """Return a model whose step is so short that thousands fit into a run."""
    return _seeded(
        torch.nn.Sequential(*(torch.nn.Linear(TINY_WIDTH, TINY_WIDTH) for _ in range(2)))
    )


def _seeded(model: Any) -> Any:
    for seed, parameter in enumerate(model.parameters()):
        parameter.data.copy_(_random([seed], parameter.shape) / (32 if parameter.dim() > 1 else 2))
    return model


def _random(seed: Sequence[int], shape: Sequence[int]) -> Any:
    # NumPy's legacy generator is the one whose numbers never change between releases.
    return torch.from_numpy(np.random.RandomState(seed).uniform(-1, 1, tuple(shape))).float()


def batches(ranks: Sequence[int], shape: Sequence[int], device: Any) -> list[Any]:
    """Return pairs of input and target, each joined from the shares of `ranks`."""
    return [
        torch.cat([_random([rank, index], (2, *shape)) for rank in ranks], dim=1).to(device)
        for index in range(_BATCHES)
    ]


class Trainer:
    def __init__(
        self,
        model: Any,
        data: list[Any],
        distribute: Callable[[Any, Any], tuple[Any, Any]] = lambda *both: both,
    ) -> None:
        self.parameters = list(model.to(data[0].device).parameters())
        optimizer = torch.optim.SGD(self.parameters, lr=_LEARNING_RATE)
        self._model, self._optimizer = distribute(model, optimizer)
        self._data = itertools.cycle(data)

    def backward(self) -> None:
        inputs, targets = next(self._data)
        self._optimizer.zero_grad()
        torch.nn.functional.mse_loss(self._model(inputs), targets).backward()

    def update(self) -> None:
        self._optimizer.step()

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.backward()
            self.update()
