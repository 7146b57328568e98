"""Modules, optimizers and losses as bytes: in one pickle, so that they share their tensors."""

import io
import types
from collections.abc import Mapping
from typing import Any

import cloudpickle
import torch

from commlib.spark.common.archive import Parts
from commlib.spark.common.pickling import StoredPickler
from commlib.torch import SyncBatchNorm

_PART = "objects.pt"


class _StoredPickler(StoredPickler):
    def reducer_override(self, value: Any) -> Any:
        # Store it as PyTorch's class, which the estimator swaps for ours while it trains.
        if type(value) is SyncBatchNorm:
            state = vars(value) | {"process_group": None}
            return object.__new__, (torch.nn.SyncBatchNorm,), state
        return super().reducer_override(value)


def pack(objects: Mapping[str, Any], *, stored: bool = False) -> Parts:
    pickling: Any = types.ModuleType("pickling")
    pickling.Pickler = _StoredPickler if stored else cloudpickle.Pickler
    file = io.BytesIO()
    torch.save(dict(objects), file, pickle_module=pickling, pickle_protocol=4)
    return {_PART: file.getvalue()}


def unpack(parts: Parts) -> dict[str, Any]:
    return dict(torch.load(io.BytesIO(parts[_PART]), map_location="cpu", weights_only=False))
