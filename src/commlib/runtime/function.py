"""Running a Python function on several ranks."""

import dataclasses
import pickle
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar, Unpack

from commlib._util.text import name_ranks
from commlib.errors import CommError, CommTimeoutError
from commlib.runtime import calls
from commlib.runtime.driver import run_job
from commlib.runtime.failures import WorkerFailure
from commlib.runtime.job import Job, Options
from commlib.runtime.lost_output import unless_lost
from commlib.runtime.providers.ssh import provider_for
from commlib.runtime.result import Cause, JobResult

_T = TypeVar("_T")


class RankError(CommError):
    """The first failure of a rank that ran a function, as in `commlib.run`.

    If the rank raised, `__cause__` is its exception, provided that it can be pickled.

    Args:
        message: What happened, and where.
        rank: The rank that failed first.
        status: Its exit status, or 128 plus the number of the signal that killed it.
        traceback: Its traceback as text, if it raised.
    """

    def __init__(
        self, message: str, rank: int = 0, status: int = 1, traceback: str | None = None
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.status = status
        self.traceback = traceback


def run(
    fn: Callable[..., _T],
    n: int,
    *,
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> list[_T]:
    """Call `fn(*args, **kwargs)` in `n` new processes.

    Args:
        fn: The function, which calls `commlib.init()` itself. It is sent with cloudpickle.
        n: The number of ranks. An elastic job starts when its hosts have this many slots.
        args: The function's positional arguments.
        kwargs: Its keyword arguments.
        **options: Those of `commlib.launch.launch`.

    Returns:
        The results in rank order. Those of an elastic job come from its last ranks.

    Raises:
        RankError: A rank raised, died or exited. It describes the first failure.
        CommTimeoutError: The job outlasted `timeout`, a host missed `start_timeout`, or an elastic
            job had too few workers for `elastic_timeout`.
        CommError: A host could not start its ranks, or an elastic job passed its `reset_limit`.
        LostOutputError: The ranks finished, but some of their output could not be written.
        BrokenPipeError: The reader of the output went away.
        TypeError: `fn` is not callable or cannot be pickled, or an option has the wrong type.
        ValueError: An option has a bad value.
    """
    calls.check_callable(fn)
    job = Job.of(calls.worker_command(), n, options)
    job = dataclasses.replace(job, call=calls.dump_call(fn, args, kwargs))
    result = run_job(job, provider_for(job))
    del job  # The pickled arguments may be as large as the results.
    return results(result)


def results(result: JobResult) -> list[Any]:
    """Return what a job's function returned on each rank, or raise why it failed. Call it once."""
    if result.signal is not None:
        # The ranks are gone, so the signal can now do to the caller what it would have done.
        signal.raise_signal(result.signal)
    if result.cause is Cause.CLOSED_OUTPUT:
        raise BrokenPipeError("the job was stopped because nobody reads its output")
    if result.cause is Cause.FINISHED:
        # Each reply is freed once it is unpickled, so that large results are not in memory twice.
        values = [_value(rank, result.replies.pop(0)) for rank in range(len(result.replies))]
        return unless_lost(values, result.lost_output)
    error = _error(result)
    for line in filter(None, [*result.notes, result.lost_output]):
        error.add_note(line)
    raise error


def rank_error(failure: WorkerFailure) -> RankError:
    error = RankError(failure.description, failure.rank, failure.status)
    with suppress(Exception):  # The rank may have died in mid-reply, or its error may not load.
        if isinstance(raised := pickle.loads(failure.reply), calls.Raised):
            message = f"{failure.description}\n\n{raised.traceback.rstrip()}"
            error = RankError(message, failure.rank, failure.status, raised.traceback)
            error.__cause__ = pickle.loads(raised.exception)
    return error


def _error(result: JobResult) -> CommError:
    cause, failures, text = result.cause, result.failures, "\n".join(result.explanation())
    if cause is Cause.FAILURE and failures:
        return rank_error(failures[0])
    if cause is Cause.TIMEOUT:
        late = name_ranks(result.stopped) if result.stopped else "the job"
        return CommTimeoutError(f"{late} {result.reason}", result.stopped)
    if cause is Cause.START_TIMEOUT:
        return CommTimeoutError(text, [failure.rank for failure in failures])
    if cause not in (Cause.TOO_FEW, Cause.RESET_LIMIT):
        return CommError(text or "the job was cancelled")
    kind = CommTimeoutError if cause is Cause.TOO_FEW else CommError
    error = kind("\n".join(reversed(result.explanation())))
    error.__cause__ = rank_error(failures[0]) if failures else None
    return error


def _value(rank: int, reply: bytes) -> Any:
    if not (reply and isinstance(returned := pickle.loads(reply), calls.Returned)):
        raise RankError(f"rank {rank} exited before its function returned", rank, 0)
    return returned.value
