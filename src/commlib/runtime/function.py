"""Running a Python function on several ranks."""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from typing import IO, Any, TypeVar, Unpack

import cloudpickle

from commlib._util.text import name_ranks
from commlib.errors import CommError, CommTimeoutError
from commlib.runtime.call import Call
from commlib.runtime.elastic.execution import execute as execute_elastic
from commlib.runtime.elastic.verdict import Verdict
from commlib.runtime.execution import execute
from commlib.runtime.failures import WorkerFailure
from commlib.runtime.job import Job, Options
from commlib.runtime.limits import allow_files
from commlib.runtime.lost_output import unless_lost
from commlib.runtime.result import JobResult
from commlib.runtime.supervisor import Cause
from commlib.runtime.worker import Raised, Returned

_T = TypeVar("_T")

# The ranks import what the caller can, commlib itself included, but never its main script.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from commlib.runtime.worker import main; main()"
)


class RankError(CommError):
    """`rank` was the first to fail in `commlib.run`, and ended with the exit status `status`.

    If it raised, `traceback` is its traceback as text, and `__cause__` is the exception itself,
    provided that it can be pickled.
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
    """Call `fn(*args, **kwargs)` in `n` new processes, and return the results in rank order.

    `fn` calls `commlib.init()` itself. `env` is added to the caller's environment. The first
    failure raises RankError; a job that outlasts `timeout` seconds raises CommTimeoutError.
    The other arguments are those of `launch`. A host that cannot start raises CommError.
    """
    check_callable(fn)
    search_path = [entry for entry in sys.path if isinstance(entry, str)]
    job = Job.of([sys.executable, "-c", _BOOTSTRAP, *search_path], n, options)
    allow_files(n)
    with closing(Call(range(n) if job.limits is None else ())) as call:
        dump_call(fn, args, kwargs, call.request)
        if job.limits is not None:
            return elastic_results(execute_elastic(job, call), call.replies)
        outcome = execute(job, call)
        try:
            _raise_unless_finished(outcome, call.replies, job.timeout)
        except CommError as error:
            for line in filter(None, [*outcome.notes, outcome.lost_output]):
                error.add_note(line)
            raise
        results = [_result(rank, reply) for rank, reply in call.replies.items()]
        return unless_lost(results, outcome.lost_output)


def check_callable(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {fn!r}")


def dump_call(
    fn: Callable[..., Any], args: Iterable[Any], kwargs: Mapping[str, Any] | None, file: IO[bytes]
) -> None:
    try:
        cloudpickle.dump((fn, tuple(args), dict(kwargs or {})), file)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"fn and its arguments cannot be sent to the ranks: {error}") from error


def elastic_results(verdict: Verdict, replies: Mapping[int, IO[bytes]]) -> list[Any]:
    """Return what the last members of an elastic job returned, or raise why it failed."""
    _raise_if_interrupted(verdict)
    if verdict.cause is Cause.FINISHED:
        results = [_result(rank, replies[worker]) for rank, worker in enumerate(verdict.finishers)]
        return unless_lost(results, verdict.lost_output)
    loss, text = verdict.loss, "\n".join(reversed(verdict.summary()))
    failure = loss and _rank_error(loss.failure, replies.get(loss.worker))
    if verdict.cause is Cause.FAILURE and failure is not None:
        raise failure
    late = verdict.cause in (Cause.TIMEOUT, Cause.TOO_FEW)
    raise (CommTimeoutError(text) if late else CommError(text)) from failure


def _raise_if_interrupted(outcome: JobResult | Verdict) -> None:
    if outcome.signal is not None:
        # The ranks are gone, so the signal can now do to the caller what it would have done.
        signal.raise_signal(outcome.signal)
    if outcome.cause is Cause.CLOSED_OUTPUT:
        raise BrokenPipeError("the job was stopped because nobody reads its output")


def _raise_unless_finished(
    outcome: JobResult, replies: Mapping[int, IO[bytes]], timeout: float | None
) -> None:
    _raise_if_interrupted(outcome)
    if outcome.cause is Cause.TIMEOUT:
        message = f"{name_ranks(outcome.stopped)} did not finish within {timeout:g} s"
        raise CommTimeoutError(message, outcome.stopped)
    if outcome.cause is Cause.HOST_LATE:
        raise CommTimeoutError("\n".join(outcome.summary()), outcome.stopped)
    if outcome.cause is Cause.HOST_FAILED:
        raise CommError("\n".join(outcome.summary()))
    if outcome.failures:
        first = outcome.failures[0]
        raise _rank_error(first, replies.get(first.rank))


def _rank_error(failure: WorkerFailure, file: IO[bytes] | None) -> RankError:
    reply = cause = None
    with suppress(Exception):  # The rank may have died in mid-reply, or its error may not load.
        reply = None if file is None else _load(file)
        cause = pickle.loads(reply.exception) if isinstance(reply, Raised) else None
    if not isinstance(reply, Raised):
        return RankError(failure.description, failure.rank, failure.status)
    message = f"{failure.description}\n\n{reply.traceback.rstrip()}"
    error = RankError(message, failure.rank, failure.status, reply.traceback)
    error.__cause__ = cause
    return error


def _result(rank: int, file: IO[bytes]) -> Any:
    reply = _load(file)
    if not isinstance(reply, Returned):
        raise RankError(f"rank {rank} exited before its function returned", rank, 0)
    return reply.value


def _load(file: IO[bytes]) -> Returned | Raised | None:
    if file.seek(0, os.SEEK_END) == 0:
        return None
    file.seek(0)
    reply: Returned | Raised = pickle.load(file)
    return reply
