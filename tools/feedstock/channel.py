"""The channel that receives the tested packages."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from .runner import Runner
from .workspace import Workspace


def publish(
    packages: Sequence[Path], channel: Path, workspace: Workspace, runner: Runner
) -> list[Path]:
    """Add packages to a channel, in place of any of the same file name, and index it."""
    published = []
    for package in packages:
        path = channel / package.parent.name / package.name
        path.parent.mkdir(parents=True, exist_ok=True)
        # Under another name first, so that an interruption leaves no partial package.
        partial = path.with_name(f".{path.name}.partial")
        shutil.copyfile(package, partial)
        published.append(partial.replace(path))
    runner.announce("indexing the channel")
    index = workspace.command("feedstock", "python", "-m", "conda_index", channel)
    runner.run(index, {}, workspace.scratch)
    return published


def describe(package: Path) -> list[str]:
    """Name, version, build string, platform and size."""
    stem = package.name.removesuffix(".conda").removesuffix(".tar.bz2")
    return [*stem.rsplit("-", 2), package.parent.name, f"{package.stat().st_size / 1000:,.0f} kB"]


def install_command(channel: Path, framework: str | None) -> str:
    package = f"commlib-{framework}" if framework else "commlib"
    return shlex.join(["conda", "install", "-c", str(channel), "-c", "conda-forge", package])
