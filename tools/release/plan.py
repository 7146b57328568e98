"""What the build and release workflows build."""

import json
from typing import NamedTuple

from . import ROOT, ReleaseError
from .recipe import RECIPE, RecordedRelease
from .repository import git
from .versions import NO_RELEASE


class _Platform(NamedTuple):
    runner: str
    """A native one, because a package is uploaded only after its tests have run."""
    experimental: bool
    """It has never been built on that runner, so its failure does not fail the workflow."""


_PLATFORMS = {
    "linux_64": _Platform("ubuntu-24.04", experimental=False),
    "linux_aarch64": _Platform("ubuntu-24.04-arm", experimental=True),
}


def plan(base: str) -> str:
    """The workflows' outputs: the platforms, and whether to build the release or the checkout."""
    configs: dict[str, list[str]] = {}
    for path in sorted(ROOT.glob(".ci_support/*.yaml")):
        configs.setdefault(_platform(path.stem), []).append(path.stem)
    if not configs:
        raise ReleaseError("there are no configurations in .ci_support/: run `make rerender`")
    platforms = [
        {"platform": name, **_PLATFORMS[name]._asdict(), "configs": own}
        for name, own in configs.items()
    ]
    return f"platforms={json.dumps(platforms)}\nsource={'release' if _is_new(base) else 'checkout'}"


def _platform(config: str) -> str:
    for platform in _PLATFORMS:
        if config.startswith(f"{platform}_"):
            return platform
    raise ReleaseError(f"no runner is known for {config}: add one to {__file__}")


def _is_new(base: str) -> bool:
    """Whether the recipe records another release, or another build of it, than at `base`."""
    now = RecordedRelease.read((ROOT / RECIPE).read_text())
    if now.version == NO_RELEASE:
        return False
    try:
        return not base or now != RecordedRelease.read(
            git("show", "--end-of-options", f"{base}:{RECIPE}")
        )
    except ReleaseError:
        # A first or a forced push. Building again does no harm, since nothing is overwritten.
        return True
