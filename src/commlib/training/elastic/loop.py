"""`run`: calling a training function again after each change of the ranks."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from commlib._util import log
from commlib.communicator.group import ignore_past_aborts
from commlib.errors import CommError, CommTimeoutError, PeerLostError, StillPendingError
from commlib.training import basics
from commlib.training.elastic import frameworks
from commlib.training.elastic.calls import run_collective
from commlib.training.elastic.commits import Commits
from commlib.training.elastic.errors import HostsUpdatedInterrupt, is_caused_by
from commlib.training.elastic.frameworks import ProcessGroups
from commlib.training.elastic.resume import resume
from commlib.training.elastic.state import State
from commlib.training.session import Session

P = ParamSpec("P")
S = TypeVar("S", bound=State)
T = TypeVar("T")


def run(func: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Decorate a training function, so that it goes on when ranks fail, join or leave.

    The function starts with rank 0's state on all ranks. After each change of the ranks it is
    called again, with the state of the last commit. Any other exception reaches the caller.

    Args:
        func: The training function, whose first argument is a `State`.

    Returns:
        A function with the same arguments, which returns once `func` has returned on all ranks.
        It raises `StateLostError` if every rank that held the state has failed, `TypeError` if
        its first argument is not a `State`, and `ValueError` in a job with parameter servers.
    """

    name = getattr(func, "__name__", type(func).__name__)

    @functools.wraps(func)
    def elastic(state: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not isinstance(state, State):
            raise TypeError(
                "the first argument of an elastic function must be a State, such as "
                f"ObjectState(batch=0), not {type(state).__name__}"
            )
        session = basics.session()
        with session.running():
            return _retry_loop(session, state, name, lambda: func(state, *args, **kwargs))

    return elastic


def _retry_loop(session: Session, state: State, name: str, train: Callable[[], T]) -> T:
    state._commits = Commits()
    groups = frameworks.groups_of(state)
    results: list[T] = []
    is_reset = False
    stalled: object = None
    while True:
        failure = None
        try:
            if not resume(session, state, groups, name, is_reset, bool(results)):
                return results[0]
            results.clear()
            try:
                results.append(train())
            except HostsUpdatedInterrupt:
                if session.driver is None:
                    raise
                state._commit()  # nothing has failed, so nothing need be lost
            else:
                # Or a rank could exit while a failure rolls the others back to their last commit.
                run_collective("the end of elastic.run", lambda _: None)
                return results[0]
        except Exception as error:
            if (failure := _failure_behind(error, session, groups)) is None:
                raise
            if isinstance(failure, CommTimeoutError) or any(g.has_raised(error) for g in groups):
                # A second one with the same ranks and no progress is the program's own bug, such as
                # a call that one rank leaves out, or a group that it destroys too soon.
                commit = state._commits.completed
                ranks = session.driver and session.driver.workers, session.size
                before, stalled = stalled, (ranks, commit and commit.number)
                if before == stalled:
                    raise
        _regroup(session, groups, failure)
        is_reset = True


def _failure_behind(
    error: Exception, session: Session, groups: list[ProcessGroups]
) -> CommError | None:
    """Return the failure to recover from, if any. Only a launcher can remove a stalled rank."""
    kinds = (PeerLostError, CommTimeoutError) if session.driver else (PeerLostError,)
    if isinstance(error, kinds) and any(each.has_raised(error) for each in groups):
        return None if isinstance(error, StillPendingError) else error
    failures = (each for each in session.failures() if isinstance(each, kinds))
    return next((each for each in failures if is_caused_by(error, each)), None)


def _regroup(session: Session, groups: list[ProcessGroups], failure: CommError | None) -> None:
    if failure:
        # Only the first line, since the advice that follows does not apply to a job that recovers.
        log.for_rank(session.rank).warning("%s", str(failure).partition("\n")[0])
    session.halt(failure or CommError("the job's hosts changed before the operation finished"))
    for each in groups:  # Other ranks may be waiting in them, for this one.
        each.close()
    # While calls still fail: one that was queued for the old ranks must not reach the new.
    frameworks.drain()
    session.regroup(failure)
    ignore_past_aborts()
    for reset in frameworks.resets:
        reset()
