"""A run's checkpoints in a store: one file for each epoch, of which the last two are kept."""

import posixpath
import re
import warnings
from typing import Any, NamedTuple, Self

from commlib.spark.common.archive import DamagedArchiveError, Format, Parts
from commlib.spark.common.store import Store

FORMAT = Format("commlib.spark checkpoint", 1)

_NAME = re.compile(r"epoch-(\d+)\.zip")
_KEPT = 2


class Checkpoint(NamedTuple):
    framework: str
    epochs: int
    """How many are complete."""
    seed: int
    """Of the shuffling, and of the validation split, which must not change on resuming."""
    lr_scale: float
    """The factor that the learning rates in `parts` include for the number of ranks."""
    history: list[dict[str, Any]]
    parts: Parts
    """In the framework's own formats for tensors, which run no code when they are read."""
    rows: str | None = None
    """The fingerprint of the DataFrame. A manifest need not have one."""

    def to_bytes(self) -> bytes:
        fields = self._asdict()
        parts = fields.pop("parts")
        return FORMAT.write(fields, parts)

    @classmethod
    def from_bytes(cls, data: bytes, origin: str) -> Self:
        manifest, parts = FORMAT.read(data, origin)
        fields: dict[str, Any] = {**manifest, "parts": parts}
        return cls(**{name: fields[name] for name in cls._fields if name in fields})


class CheckpointManager:
    def __init__(self, store: Store, run_id: str) -> None:
        self._store = store
        self._folder = store.get_checkpoint_path(run_id)

    def latest(self) -> Checkpoint | None:
        """Return the newest one that is intact. An error of the store propagates."""
        for _, path in sorted(self._files(), reverse=True):
            try:
                return Checkpoint.from_bytes(self._store.read(path), f"{path} in {self._store}")
            except DamagedArchiveError as error:
                warnings.warn(f"{error}, so that epoch is trained again", stacklevel=2)
        return None

    def check_writable(self) -> None:
        """Fail now, and not after the first epoch."""
        probe = posixpath.join(self._folder, "probe")
        self._store.write(probe, b"?")
        self._store.fs.rm_file(probe)

    def save(self, checkpoint: Checkpoint) -> None:
        path = posixpath.join(self._folder, f"epoch-{checkpoint.epochs:06}.zip")
        self._store.write(path, checkpoint.to_bytes())
        for epochs, old in self._files():
            if epochs <= checkpoint.epochs - _KEPT:
                self._store.fs.rm_file(old)

    def _files(self) -> list[tuple[int, str]]:
        self._store.fs.invalidate_cache(self._folder)
        if not self._store.exists(self._folder):
            return []
        names = map(posixpath.basename, self._store.fs.ls(self._folder, detail=False))
        matches = filter(None, map(_NAME.fullmatch, names))
        return [(int(match[1]), posixpath.join(self._folder, match[0])) for match in matches]
