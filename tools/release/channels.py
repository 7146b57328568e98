"""The places that packages are published to."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

from . import ReleaseError
from .folder_channel import FolderChannel
from .hosted_channel import HostedChannel
from .packages import Package
from .versions import Version


class Channel(Protocol):
    def check(self) -> None:
        """Raise now if publishing would fail, and not after hours of building."""

    def has_version(self, version: Version) -> bool: ...

    def add(self, packages: Sequence[Package]) -> list[Package]:
        """Add those that are not there yet, and return them. No build is ever replaced."""


def named(name: str) -> Channel:
    if hosted := re.fullmatch(r"anaconda:(\w[\w.-]*)(?:/(\w[\w.-]*))?", name):
        return HostedChannel(hosted[1], hosted[2] or "main")
    if name.startswith("file:///"):
        return FolderChannel(Path(unquote(name.removeprefix("file://"))))
    # conda would take a bare word for a hosted channel, and a mistake here is hard to take back.
    if not re.match(r"\w+:", name) and ("/" in name or (name and Path(name).is_dir())):
        return FolderChannel(Path(name).expanduser().resolve())
    raise ReleaseError(
        f"{name!r} is not a channel: give a folder, such as ./channel, or anaconda:OWNER[/LABEL]"
    )


def publish(packages: Sequence[Package], channel: Channel) -> None:
    added = channel.add(packages)
    for package in packages:
        print("added" if package in added else "kept ", package.key)
    print(f"{channel}: {len(added)} added, {len(packages) - len(added)} already there")
