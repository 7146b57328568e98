"""Adds the licences of statically linked code to a wheel, from the packages that gave that code."""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from tools.release import ReleaseError

# nanobind's package has the licence of its robin_map too. nvcc links start-up code into a plugin.
_PACKAGES = {"cuda": "cuda-nvcc-tools", "nanobind": "nanobind", "openssl": "libopenssl-static"}


def add(names: Sequence[str], dist_info: Path) -> None:
    folder = dist_info / "licenses"
    before = set(folder.rglob("*"))
    for name in names:
        shutil.copytree(_source(name), folder / name)
    added = sorted(path for path in set(folder.rglob("*")) - before if path.is_file())
    fields = "".join(f"License-File: {path.relative_to(folder)}\n" for path in added)
    metadata = dist_info / "METADATA"
    headers, _, description = metadata.read_text("utf-8").partition("\n\n")
    metadata.write_text(f"{headers.rstrip()}\n{fields}\n{description}", "utf-8")


def _source(name: str) -> Path:
    if name == "gcc":
        return Path(sys.prefix, "share/licenses/gcc")
    (record,) = Path(sys.prefix, "conda-meta").glob(f"{_PACKAGES[name]}-[0-9]*.json")
    folder = Path(json.loads(record.read_text())["extracted_package_dir"], "info/licenses")
    if not folder.is_dir():
        raise ReleaseError(
            f"conda's package cache no longer has {folder}: "
            "run `scripts/environment remove wheels`, and try again"
        )
    return folder
