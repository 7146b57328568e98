"""Package files, as build-locally.py leaves them."""

from dataclasses import dataclass
from pathlib import Path

from . import ReleaseError


@dataclass(frozen=True)
class Package:
    path: Path
    name: str
    version: str

    @property
    def key(self) -> str:
        """Its path in a channel, which identifies one build permanently."""
        return f"{self.path.parent.name}/{self.path.name}"


def find(folder: Path) -> list[Package]:
    """The packages anywhere under `folder`. Configurations share some: the first is taken."""
    found: dict[str, Package] = {}
    for path in sorted([*folder.rglob("*.conda"), *folder.rglob("*.tar.bz2")]):
        parts = path.name.rsplit("-", 2)
        subdir = path.parent.name
        if len(parts) != 3 or not (subdir == "noarch" or subdir.startswith("linux-")):
            raise ReleaseError(f"{path} is not laid out as PLATFORM/NAME-VERSION-BUILD.conda")
        package = Package(path, parts[0], parts[1])
        found.setdefault(package.key, package)
    if not found:
        raise ReleaseError(f"there are no packages under {folder}")
    return list(found.values())
