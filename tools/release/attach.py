"""Attaches wheels to a release on GitHub, through its `gh` command."""

from pathlib import Path

from . import ReleaseError
from .programs import output_of, run
from .versions import Version


def attach(tag: str, folder: Path) -> None:
    """Make the release if need be, and add the wheels that it lacks. None is ever replaced."""
    version = Version.parse(tag, prefix="v")
    if version is None:
        raise ReleaseError(f"{tag!r} is not a release's tag, such as v1.2.3")
    wheels = sorted(folder.absolute().glob("*.whl"))
    if not wheels:
        raise ReleaseError(f"there are no wheels in {folder}")
    for wheel in wheels:
        if wheel.name.split("-")[1:2] != [str(version)]:
            raise ReleaseError(
                f"{wheel.name} is not of version {version}: the tag must match pyproject.toml"
            )

    tags = output_of("gh", "release", "list", "--limit=1000", "--json=tagName", "--jq=.[].tagName")
    if tag not in tags.splitlines():
        notes = "CHANGELOG.md says what has changed, and docs/install.md which wheel to install."
        options = ["--verify-tag", f"--title=commlib {version}", f"--notes={notes}"]
        output_of("gh", "release", "create", tag, *options)
    assets = output_of("gh", "release", "view", tag, "--json=assets", "--jq=.assets[].name")
    for wheel in wheels:
        if wheel.name in assets.splitlines():
            print("kept ", wheel.name)
        else:
            run("gh", "release", "upload", tag, wheel, minutes=10, capture=True)
            print("added", wheel.name)
