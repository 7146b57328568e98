"""What git knows: tags, the remote, and changes."""

from pathlib import Path

from . import ROOT, ReleaseError
from .programs import output_of
from .versions import Version


def git(*words: str | Path, stdin: str = "") -> str:
    return output_of("git", *words, stdin=stdin)


def origin() -> str | None:
    return git("remote", "get-url", "origin") if "origin" in git("remote").split() else None


def releases(repository: str) -> dict[Version, str]:
    """The commit of each release tag. Pre-releases and other tags are left out."""
    commits = {}
    for line in git("ls-remote", "--tags", "--", repository).splitlines():
        commit, name = line.split("\t")
        # An annotated tag is listed twice, the second time with its commit.
        if version := Version.parse(name.removesuffix("^{}"), prefix="refs/tags/v"):
            commits[version] = commit
    return commits


def changes(*paths: str) -> list[str]:
    """A line for each uncommitted or untracked file."""
    return git("status", "--porcelain", "--untracked-files=all", "--", *paths).splitlines()


def require_committed(*paths: str) -> None:
    # In an unpacked sdist, git would answer for whichever repository lies around it.
    if not (ROOT / ".git").exists():
        raise ReleaseError(f"{ROOT} is not a git checkout")
    if lines := changes(*paths):
        raise ReleaseError("\n  ".join(["commit or stash these changes first:", *lines]))


def require_identity() -> None:
    try:
        git("var", "GIT_COMMITTER_IDENT")
    except ReleaseError:
        raise ReleaseError("git does not know who you are: set user.name and user.email") from None


def restore(*paths: str) -> None:
    """Undo every change under `paths`."""
    git("clean", "--force", "-d", "--", *paths)
    if tracked := [path for path in paths if git("ls-files", "--", path)]:
        git("checkout", "HEAD", "--", *tracked)
