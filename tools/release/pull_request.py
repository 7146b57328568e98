"""Proposes a bump on GitHub, through its `gh` command."""

from . import repository
from .bump import WRITTEN
from .programs import output_of
from .repository import git


def propose(message: str) -> str:
    """Commit what bump wrote to a new branch, open a pull request, and say what happened."""
    subject, _, body = message.partition("\n\n")
    base = git("symbolic-ref", "--short", "HEAD")
    paths = [path for path in WRITTEN if repository.changes(path)]
    git("add", "--all", "--", *paths)
    # Named after the change, so that it is proposed once, and nobody's commits are pushed over.
    change = git("diff", "--cached", "--unified=0", "--", *paths)
    branch = "bump/" + git("patch-id", "--stable", stdin=change + "\n")[:12]

    earlier = output_of(
        "gh", "pr", "list", "--head", branch, "--state=all", "--json=url", "--jq=.[].url"
    )
    if earlier:
        return f"Proposed before: {earlier}"
    if not git("ls-remote", "--heads", "origin", branch):
        git("switch", "--create", branch)
        git("commit", "--file=-", "--", *paths, stdin=message)
        git("push", "origin", branch)
    options = [f"--base={base}", f"--head={branch}", f"--title={subject}", "--body-file=-"]
    url = output_of("gh", "pr", "create", *options, stdin=body)
    # A pull request from a workflow's own token starts no workflow by itself. A dispatch does.
    for workflow in ("test.yml", "build.yml"):
        output_of("gh", "workflow", "run", workflow, "--ref", branch)
    return f"Opened {url}"
