"""A channel that is an indexed folder."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from . import ReleaseError
from .locks import locked
from .packages import Package
from .programs import run
from .versions import Version


class FolderChannel:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __str__(self) -> str:
        return str(self._folder)

    def check(self) -> None:
        nearest = next(path for path in (self._folder, *self._folder.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise ReleaseError(f"cannot publish to {self}: {nearest} is not a writable folder")

    def has_version(self, version: Version) -> bool:
        return any(self._folder.glob(f"*/libcommlib-{version}-*"))

    def add(self, packages: Sequence[Package]) -> list[Package]:
        with locked(self._folder, seconds=600):
            new = [package for package in packages if not (self._folder / package.key).exists()]
            for package in new:
                _copy_atomically(package.path, self._folder / package.key)
            # Even with nothing new: an earlier run may have ended before it got here.
            run(sys.executable, "-m", "conda_index", self._folder, minutes=30, capture=True)
        return new


def _copy_atomically(source: Path, target: Path) -> None:
    # A truncated file under its final name would never be replaced.
    target.parent.mkdir(exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    try:
        shutil.copyfile(source, partial)
        with open(partial, "rb") as file:
            os.fsync(file.fileno())
        partial.rename(target)
    finally:
        partial.unlink(missing_ok=True)
