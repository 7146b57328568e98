"""Turns the commit that is checked out into a tag, an sdist and published packages."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from . import ROOT, ReleaseError, channels, packages, repository, tarball
from .channels import Channel
from .locks import locked
from .programs import ENVIRONMENT, output_of, run
from .recipe import RECIPE, RecordedRelease
from .repository import git
from .versions import NO_RELEASE, Version


def release(channel: Channel, branch: str, build_options: Sequence[str]) -> None:
    """Tag and publish only once every package has passed, so that a failure needs no undoing."""
    repository.require_committed()
    commit = git("rev-parse", "HEAD")
    version = Version.of_project((ROOT / "pyproject.toml").read_text())
    _check(version, commit, branch, channel)

    scratch = Path(output_of(ENVIRONMENT, "home"), "release")
    with locked(scratch, seconds=0):
        sdist, tested = _build(version, commit, scratch, build_options)
        found = packages.find(tested)
        # Again, because the build may have taken hours.
        if not _check(version, commit, branch, channel):
            git("tag", "--annotate", f"--message=commlib {version}", version.tag, commit)
        (ROOT / "dist").mkdir(exist_ok=True)
        shutil.copyfile(sdist, ROOT / "dist" / sdist.name)
        print(f"Tagged {version.tag}, and wrote dist/{sdist.name}", flush=True)
        try:
            channels.publish(found, channel)
        except (ReleaseError, OSError) as error:
            retry = f"make publish CHANNEL={shlex.quote(str(channel))} PACKAGES={tested}"
            raise ReleaseError(f"{error}\nThe packages are kept. To finish:\n  {retry}") from None
    if repository.origin():
        print(f"Now push the tag:\n  git push origin {branch} {version.tag}")


def _check(version: Version, commit: str, branch: str, channel: Channel) -> bool:
    """Return whether the commit has its tag already, as when a release is repeated elsewhere."""
    if not git("for-each-ref", "--contains", commit, f"refs/heads/{branch}"):
        raise ReleaseError(f"this commit is not on {branch}: merge it, or name another --branch")
    local = repository.releases(str(ROOT))
    remote = repository.releases("origin") if repository.origin() else {}
    advice = "raise the version in pyproject.toml, and commit that"
    if others := {tags[version] for tags in (local, remote) if version in tags} - {commit}:
        raise ReleaseError(f"{version.tag} is already the tag of {others.pop()[:12]}: {advice}")
    channel.check()
    if version in local:
        return True
    if version in remote:
        raise ReleaseError(f"origin has {version.tag}, and this clone does not: git fetch --tags")
    if version <= (newest := max(local | remote, default=NO_RELEASE)):
        raise ReleaseError(f"{version} is not newer than {newest}: {advice}")
    if channel.has_version(version):
        raise ReleaseError(f"{channel} already has {version}, from an unknown commit: {advice}")
    repository.require_identity()
    return False


def _build(
    version: Version, commit: str, scratch: Path, options: Sequence[str]
) -> tuple[Path, Path]:
    """Return the sdist, and the folder of the packages that were built from it."""
    # An export has no ignored files, and does not change if the checkout does.
    tree, tested, archive = scratch / "tree", scratch / "packages", scratch / "tree.tar"
    for folder in (tree, tested):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    git("archive", f"--output={archive}", commit)
    output_of("tar", "--extract", f"--file={archive}", f"--directory={tree}")

    print(f"Building the sdist of {version}", flush=True)
    build = ["python", "-m", "build", "--sdist", "--no-isolation", "--skip-dependency-check"]
    run(ENVIRONMENT, "run", "sdist", *build, "--outdir", scratch, tree, minutes=60, capture=True)
    sdist = scratch / f"commlib-{version}.tar.gz"

    # The recipe's build number counts rebuilds of the release that it records, and no other.
    recorded = RecordedRelease.read((tree / RECIPE).read_text())
    number = recorded.build_number if recorded.version == version else 0
    url = sdist.as_uri()
    RecordedRelease(version, number, url, tarball.checksum(url, version)).write(tree / RECIPE)
    command = [sys.executable, str(tree / "build-locally.py"), "--release", "--output", str(tested)]
    # Inside this checkout's own, so that `make clean` removes the export's environments too.
    run(*command, *options, minutes=24 * 60, variables={"DEV_CACHE": str(scratch / "cache")})
    return sdist, tested
