"""Brings the recipe up to the newest release and the newest pins."""

from dataclasses import replace

from . import ROOT, pins, repository, tarball
from .recipe import RECIPE, RecordedRelease
from .versions import NO_RELEASE

WRITTEN = (RECIPE, *pins.RENDERED)


def bump(source: str | None, url: str | None) -> str | None:
    """Return a commit message for what changed, or None. A failure leaves the tree as it was."""
    repository.require_committed(*WRITTEN)
    old = RecordedRelease.read((ROOT / RECIPE).read_text())
    new = _newest(old, source, url and tarball.template(url))

    old_pins = pins.read(ROOT)
    try:
        print("Rendering .ci_support/ with conda-forge's newest pins", flush=True)
        pins.rerender_with_the_newest()
        new_pins = pins.read(ROOT)
        pins.require_one_toolchain(new_pins)
        pin_changes = pins.changes(old_pins, new_pins)
        if pin_changes and new == old:
            new = replace(old, build_number=old.build_number + 1)
        if new != old:
            new.write(ROOT / RECIPE)
    except BaseException:
        repository.restore(*WRITTEN)
        raise
    return _message(old, new, pin_changes) if repository.changes(*WRITTEN) else None


def _newest(recorded: RecordedRelease, source: str | None, url: str | None) -> RecordedRelease:
    origin = repository.origin()
    # By its name, since its address may hold a token, which an error would show.
    tags = repository.releases(source or ("origin" if origin else str(ROOT)))
    version = max(tags, default=NO_RELEASE)
    if version <= recorded.version:
        return recorded
    if not url and recorded.version == NO_RELEASE:
        url = tarball.template_of_repository(source or origin or "")
    url = url or tarball.template(recorded.url)
    print(f"Downloading {version.tag}", flush=True)
    return RecordedRelease(version, 0, url, tarball.checksum(url, version))


def _message(old: RecordedRelease, new: RecordedRelease, pin_changes: list[str]) -> str:
    if new.version != old.version:
        text = (
            f"Package {new.version}\n\nThe recipe records {new.version.tag}, with build number 0."
        )
    elif pin_changes:
        text = f"Rebuild with new pins\n\nThe build number rises to {new.build_number}."
    else:
        text = "Rerender the feedstock\n\nNo pin moved, so the build number stays."
    return "\n".join([text, *(f"- {change}" for change in pin_changes)])
