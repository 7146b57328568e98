"""Between a batch's arrays and a module's tensors."""

from typing import Any

import torch

from commlib.spark.common.archive import Parts
from commlib.spark.common.arrays import Array
from commlib.spark.common.errors import InputError
from commlib.spark.common.frameworks import Predict
from commlib.spark.torch.packing import unpack


class TensorConverter:
    """Makes tensors that suit a module: on its device, and floats of its own width."""

    def __init__(self, model: torch.nn.Module) -> None:
        floats = (each for each in model.parameters() if each.is_floating_point())
        like = next(floats, torch.empty(0))
        self._dtype, self._device = like.dtype, like.device

    def tensor(self, array: Array) -> torch.Tensor:
        # Integers stay so for embeddings, and PyTorch indexes with int64.
        dtype = torch.int64 if array.dtype.kind in "iu" else self._dtype
        return torch.tensor(array, device=self._device).to(dtype)

    def inputs(self, features: list[Array]) -> list[torch.Tensor]:
        return [self.tensor(each[:, None] if each.ndim == 1 else each) for each in features]


def as_list(outputs: Any) -> list[torch.Tensor]:
    listed = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    if not all(isinstance(each, torch.Tensor) for each in listed):
        raise InputError(
            f"the model must return a tensor or a tuple of them, not a {type(outputs).__name__}"
        )
    return listed


def predict(model: torch.nn.Module, features: list[Array]) -> list[Array]:
    with torch.no_grad():
        outputs = as_list(model.eval()(*TensorConverter(model).inputs(features)))
    return [each.cpu().double().numpy() for each in outputs]


def predictor(parts: Parts) -> Predict:
    model = unpack(parts)["model"]
    return lambda features: predict(model, features)
