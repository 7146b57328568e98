"""The commits that a rank holds, and choosing the one from which all go on.

A rank saves, then waits until all ranks have, and only then drops its older commit. So after a rank
failure some ranks may be a commit ahead, but all have the last one that any rank saw complete.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class CommitId(NamedTuple):
    resets: int
    """Grows with each reset, so that a commit which was abandoned is never taken for a new one."""
    number: int


class HeldCommits(NamedTuple):
    ids: list[CommitId]
    completed: CommitId | None


class Commits:
    def __init__(self) -> None:
        self.saved: dict[CommitId, Any] = {}
        self.completed: CommitId | None = None

    def next_id(self) -> CommitId:
        resets, number = self.completed or (0, 0)
        return CommitId(resets, number + 1)

    def complete(self, commit_id: CommitId) -> None:
        self.saved, self.completed = {commit_id: self.saved[commit_id]}, commit_id

    def held(self) -> HeldCommits:
        return HeldCommits(list(self.saved), self.completed)


def latest_of_each(all_held: Sequence[HeldCommits]) -> dict[int, CommitId]:
    """Return each rank's newest commit, but not for those that have missed a completed one."""
    floor = max((each.completed for each in all_held if each.completed), default=CommitId(0, 0))
    newest = {rank: max(each.ids) for rank, each in enumerate(all_held) if each.ids}
    return {rank: commit_id for rank, commit_id in newest.items() if commit_id >= floor}


def next_reset_count(all_held: Sequence[HeldCommits]) -> int:
    return 1 + max((commit_id.resets for each in all_held for commit_id in each.ids), default=0)
