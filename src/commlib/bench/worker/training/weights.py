"""Compares trained weights with those of one process on the whole batch."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .models import Trainer

# DDP and commlib both rearrange their buckets after the first step.
_STEPS = 4


def save_reference(trainer: Trainer, path: str) -> None:
    before = [array.copy() for array in _arrays(trainer)]
    trainer.train(_STEPS)
    after = _arrays(trainer)
    np.savez(path, *after, moved=[np.abs(after[i] - old).max() for i, old in enumerate(before)])


def error(trainer: Trainer, path: str) -> float:
    """Train, and return the worst element's error, as a share of how far its tensor moved."""
    trainer.train(_STEPS)
    with np.load(path) as reference:
        errors = [np.abs(a - reference[f"arr_{i}"]).max() for i, a in enumerate(_arrays(trainer))]
        return float(np.max(errors / reference["moved"]))


def checksum(trainer: Trainer) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in _arrays(trainer)))


def _arrays(trainer: Trainer) -> list[NDArray[Any]]:
    return [parameter.detach().cpu().numpy() for parameter in trainer.parameters]
