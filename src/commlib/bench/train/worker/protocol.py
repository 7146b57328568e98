"""How the benchmark talks to ranks that stay alive: lines of JSON, through pipes in one folder."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class WorkerSpec:
    """One launch of one library."""

    library: str
    #: Keyword arguments for the library's wrapper of the model or optimizer.
    options: dict[str, Any]
    ranks: int
    device: str
    layers: int
    batch: int
    #: The cores that a rank may use, or None to keep its launcher's binding.
    cores: list[int] | None = None
    share_gpus: bool = False

    def save(self, folder: Path) -> None:
        (folder / "spec.json").write_text(encode(asdict(self)).decode())

    @classmethod
    def load(cls, folder: Path) -> WorkerSpec:
        return cls(**json.loads((folder / "spec.json").read_text()))


def request_pipe(folder: Path, rank: int) -> Path:
    """Carries `{"method": ..., "arguments": ...}`, which names a method of `Rank`."""
    return folder / f"{rank}.requests"


def reply_pipe(folder: Path) -> Path:
    """Carries `{"pid": ..., "value": ...}` or `{"error": ...}` from all ranks.

    A reply must be shorter than PIPE_BUF, or those of two ranks could mix.
    """
    return folder / "replies"


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"
