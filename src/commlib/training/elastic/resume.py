"""Bringing all ranks to the same commit, as `run` begins and whenever the ranks have changed."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from commlib._util.text import counted
from commlib.errors import CommError
from commlib.training.elastic import commits
from commlib.training.elastic.calls import together
from commlib.training.elastic.commits import Holding, Stamp
from commlib.training.elastic.errors import StateLostError
from commlib.training.elastic.state import State
from commlib.training.session import Session

_IN_A_CALLBACK = (
    "a reset callback cannot communicate, because the new ranks do not run it: leave that call "
    "out, since elastic.run gives them the state"
)


class _Answer(NamedTuple):
    function: str
    holding: Holding
    is_newcomer: bool
    is_reset: bool
    has_finished: bool
    sets: dict[int, list[int]]

    @property
    def is_entering(self) -> bool:
        return not self.is_newcomer and not self.holding.stamps


def resume(
    session: Session, state: State, function: str, is_reset: bool, has_finished: bool
) -> bool:
    """Return False if there is nothing to resume, because every rank had finished."""
    holding = state._commits.holding()
    sets = session.sets.declared()
    mine = _Answer(function, holding, session.is_newcomer, is_reset, has_finished, sets)
    answers = together("elastic.run", lambda comm: comm.allgather_object(mine))
    is_reset = any(each.is_reset or each.is_newcomer for each in answers)
    root, stamp = _source(answers, state._is_opaque())
    if session.is_newcomer and answers[root].function != function:
        raise CommError(
            f"this rank has joined in {function}(), but the others are in "
            f"{answers[root].function}(). A job that ranks join needs one elastic function: keep "
            "its phase in the state."
        )
    if is_reset:
        together("process sets", lambda comm: session.sets.rebuild(comm, answers[root].sets))
    if _is_over(answers):
        # The others saw the last call end just before the loss, and are here for the next one.
        return not has_finished and resume(session, state, function, is_reset, has_finished)

    if stamp in holding.stamps:
        state._go_back(stamp)
    elif state._is_opaque() and holding.stamps:
        state._go_back(max(holding.stamps))
    if is_reset and not session.is_newcomer:
        with session.refusing(_IN_A_CALLBACK * any(each.is_newcomer for each in answers)):
            state.on_reset()
    holdings = [each.holding for each in answers]
    state._hand_over(root, [r for r, each in enumerate(holdings) if stamp not in each.stamps])
    state._commit(Stamp(commits.next_era(holdings), stamp.number if stamp else 0))
    session.is_newcomer = False
    if is_reset and session.rank == root and session.options.log_level != "error":
        ranks = counted(session.size, "rank")
        since = f"commit {stamp.number}" if stamp and stamp.number else "the start"
        sys.stderr.write(f"commlib: training goes on from {since}, on {ranks}\n")
    return True


def _is_over(answers: Sequence[_Answer]) -> bool:
    is_nobody_training = all(each.has_finished or each.is_entering for each in answers)
    return is_nobody_training and any(each.has_finished for each in answers)


def _source(answers: Sequence[_Answer], is_opaque: bool) -> tuple[int, Stamp | None]:
    """Return the rank whose state counts, and its commit: None for the values that it has now."""
    latest = commits.latest_of_each([each.holding for each in answers])
    root: int | None
    if latest:
        # An opaque state has one copy, so its ranks cannot go back to meet the slowest.
        root = min(latest) if is_opaque else min(latest, key=latest.__getitem__)
    else:
        root = next((rank for rank, each in enumerate(answers) if not each.is_newcomer), None)
    if root is None:
        raise StateLostError(
            "no rank has the training state: all that had it were lost before they could pass it "
            "on. Start the job again, from a checkpoint."
        )
    if is_opaque and root:
        raise StateLostError(
            f"only rank {root} has the training state, and a subclass's own sync() reads rank 0's. "
            "Start the job again, from a checkpoint."
        )
    return root, latest.get(root)
