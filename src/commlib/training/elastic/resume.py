"""Bringing all ranks to the same commit, as `run` begins and whenever the ranks have changed."""

from collections.abc import Sequence
from typing import NamedTuple

from commlib._util import log
from commlib._util.text import counted
from commlib.errors import CommError
from commlib.training.elastic import commits
from commlib.training.elastic.calls import run_collective
from commlib.training.elastic.commits import CommitId, HeldCommits
from commlib.training.elastic.errors import StateLostError
from commlib.training.elastic.frameworks import ProcessGroups
from commlib.training.elastic.state import State
from commlib.training.session import Session

_IN_A_CALLBACK = (
    "a reset callback cannot communicate, because the new ranks do not run it: leave that call "
    "out, since elastic.run gives them the state"
)


class _RankReport(NamedTuple):
    function: str
    held: HeldCommits
    is_newcomer: bool
    is_reset: bool
    has_finished: bool
    sets: dict[int, list[int]]
    stale_groups: list[bool]

    @property
    def is_entering(self) -> bool:
        return not self.is_newcomer and not self.held.ids


def resume(
    session: Session,
    state: State,
    groups: list[ProcessGroups],
    function: str,
    is_reset: bool,
    has_finished: bool,
) -> bool:
    """Return False if there is nothing to resume, because every rank had finished."""
    held = state._commits.held()
    sets = session.sets.declared()
    stale = [each.is_stale for each in groups]
    mine = _RankReport(function, held, session.is_newcomer, is_reset, has_finished, sets, stale)
    reports = run_collective("elastic.run", lambda comm: comm.allgather_object(mine))
    is_reset = any(each.is_reset or each.is_newcomer for each in reports)
    root, commit_id = _source(reports, state._has_custom_methods())
    if session.is_newcomer and reports[root].function != function:
        raise CommError(
            f"this rank has joined in {function}(), but the others are in "
            f"{reports[root].function}(). A job that ranks join needs one elastic function: keep "
            "its phase in the state."
        )
    if is_reset:
        run_collective("process sets", lambda comm: session.sets.rebuild(comm, reports[root].sets))
    if is_reset or any(any(each.stale_groups) for each in reports):
        _reopen(session, groups, reports)
    if _is_over(reports):
        # The other ranks left the previous `run` just before the failure, and are in the next one.
        return not has_finished and resume(session, state, groups, function, is_reset, has_finished)

    if commit_id in held.ids:
        state._roll_back(commit_id)
    elif state._has_custom_methods() and held.ids:
        state._roll_back(max(held.ids))
    if is_reset and not session.is_newcomer:
        with session.blocking_submissions(
            _IN_A_CALLBACK * any(each.is_newcomer for each in reports)
        ):
            state.on_reset()
    all_held = [each.held for each in reports]
    state._sync_from(root, [r for r, each in enumerate(all_held) if commit_id not in each.ids])
    state._commit(
        CommitId(commits.next_reset_count(all_held), commit_id.number if commit_id else 0)
    )
    session.is_newcomer = False
    if is_reset and session.rank == root:
        ranks = counted(session.size, "rank")
        since = f"commit {commit_id.number}" if commit_id and commit_id.number else "the start"
        log.for_rank(root).warning("training goes on from %s, on %s", since, ranks)
    return True


def _reopen(session: Session, groups: list[ProcessGroups], reports: Sequence[_RankReport]) -> None:
    if len(groups) < max(len(each.stale_groups) for each in reports):
        raise CommError(
            "the other ranks have a default process group, and this one has none: every rank must "
            "call init_process_group, after init and before elastic.run"
        )
    for each in groups:
        copy = run_collective("process groups", lambda comm: comm.split(0))
        assert copy is not None
        try:
            each.reopen(copy)
        except CommError as error:
            session.halt(error)  # since `run` recovers from a negotiator's failure
            copy.close()
            raise


def _is_over(reports: Sequence[_RankReport]) -> bool:
    is_nobody_training = all(each.has_finished or each.is_entering for each in reports)
    return is_nobody_training and any(each.has_finished for each in reports)


def _source(
    reports: Sequence[_RankReport], has_custom_methods: bool
) -> tuple[int, CommitId | None]:
    """Return the rank to take the state from, and its commit, or None for its current values."""
    latest = commits.latest_of_each([each.held for each in reports])
    root: int | None
    if latest:
        # A custom `save` keeps one copy, so ranks cannot roll back to an older commit.
        root = min(latest) if has_custom_methods else min(latest, key=latest.__getitem__)
    else:
        root = next((rank for rank, each in enumerate(reports) if not each.is_newcomer), None)
    if root is None:
        raise StateLostError(
            "no rank has the training state: all that had it were lost before they could pass it "
            "on. Start the job again, from a checkpoint."
        )
    if has_custom_methods and root:
        raise StateLostError(
            f"only rank {root} has the training state, and a subclass's own sync() reads rank 0's. "
            "Start the job again, from a checkpoint."
        )
    return root, latest.get(root)
