"""What the build workflow builds."""

import json

from . import ROOT, ReleaseError
from .recipe import RECIPE, RecordedRelease
from .repository import git
from .versions import NO_RELEASE

# Native runners, because a package is uploaded only after its tests have run.
_RUNNERS = {"linux_64": "ubuntu-24.04", "linux_aarch64": "ubuntu-24.04-arm"}


def plan(base: str) -> str:
    """The workflow's outputs: its jobs, and whether they build the release or the checkout."""
    jobs = [
        {"config": path.stem, "runner": _runner(path.stem)}
        for path in sorted(ROOT.glob(".ci_support/*.yaml"))
    ]
    if not jobs:
        raise ReleaseError("there are no configurations in .ci_support/: run `make rerender`")
    return f"jobs={json.dumps(jobs)}\nsource={'release' if _is_new(base) else 'checkout'}"


def _runner(config: str) -> str:
    for platform, runner in _RUNNERS.items():
        if config.startswith(f"{platform}_"):
            return runner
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
