"""The four lines of recipe/meta.yaml that record a release."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from . import ReleaseError
from .versions import Version

RECIPE = "recipe/meta.yaml"
VERSION_IN_URL = "{{ version }}"

# The forms that conda-forge's bot edits too.
_LINES = {
    "version": '{%% set version = "%s" %%}',
    "build_number": "{%% set build_number = %s %%}",
    "url": "  url: %s",
    "sha256": "  sha256: %s",
}
# The recipe ranks CUDA versions and Pythons by adding hundreds.
_BUILD_NUMBERS = 100


@dataclass(frozen=True)
class RecordedRelease:
    version: Version
    build_number: int
    url: str
    sha256: str

    @classmethod
    def read(cls, recipe: str) -> Self:
        values = {name: _find(recipe, name)[1] for name in _LINES}
        version = Version.parse(values["version"])
        if version is None or not values["build_number"].isdecimal():
            raise ReleaseError(f"{RECIPE} needs a version like 1.2.3, and a plain build number")
        return cls(version, int(values["build_number"]), values["url"], values["sha256"])

    def write(self, path: Path) -> None:
        if self.build_number >= _BUILD_NUMBERS:
            raise ReleaseError(
                f"build {self.build_number} would rank as a CUDA build: release a new version"
            )
        recipe = path.read_text()
        for name in _LINES:
            start, end = _find(recipe, name).span(1)
            recipe = f"{recipe[:start]}{getattr(self, name)}{recipe[end:]}"
        path.write_text(recipe)


def _find(recipe: str, name: str) -> re.Match[str]:
    pattern = re.escape(_LINES[name] % "VALUE").replace("VALUE", "(.+)")
    lines = list(re.finditer(f"^{pattern}$", recipe, re.MULTILINE))
    if len(lines) != 1:
        raise ReleaseError(
            f"{RECIPE} must have one line `{_LINES[name] % '...'}`, not {len(lines)}"
        )
    return lines[0]
