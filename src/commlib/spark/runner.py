"""A function on a fixed number of ranks, each under one task of a barrier stage."""

import io
import pickle
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, TextIO, TypeVar

import cloudpickle

from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.runtime.function import check_callable, dump_call
from commlib.runtime.lost_output import unless_lost
from commlib.runtime.seat import Seat, Ticket
from commlib.runtime.sinks import say
from commlib.runtime.venue import Venue
from commlib.spark import task
from commlib.spark.desk import Desk, Task
from commlib.spark.jobs import SparkJobs
from commlib.spark.messages import Start
from commlib.spark.options import RunOptions
from commlib.spark.slot import Slot
from commlib.spark.watch import Watch

_T = TypeVar("_T")

_SECONDS_BETWEEN_QUERIES = 0.5
_SECONDS_TO_LOAD = 120.0


class NoTasksError(CommError):
    """Spark ended the job with too few tasks, as it does for a DataFrame that has no rows."""


def run(
    fn: Callable[..., _T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: str | Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[_T]:
    """Call `fn(*args, **kwargs)` on `num_proc` ranks, and return the results in rank order.

    `fn` calls `init` itself. The first failure raises RankError, and a cluster that cannot run
    all the tasks within `start_timeout` seconds CommTimeoutError. docs/spark.md has the rest.
    """
    options = RunOptions.of(num_proc, start_timeout, env, stdout, stderr, verbose, nics)
    return launch(options, fn, args, kwargs)


def launch(
    options: RunOptions,
    fn: Callable[..., _T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    frame: Any = None,
    on_report: Callable[[Any], None] | None = None,
) -> list[_T]:
    """`task.partition` gives each rank a part of `frame`, and `task.report` calls `on_report`."""
    check_callable(fn)
    call = io.BytesIO()
    dump_call(fn, args, kwargs, call)
    n, ranks = options.num_proc, dict[int, int]()
    exit_timeout = options.exit_timeout
    # Spark refuses barrier stages under dynamic allocation. The ranks wait for each other anyway.
    barrier = not options.allocates_dynamically
    with ExitStack() as stack:
        jobs = stack.enter_context(closing(SparkJobs(options.context, f"commlib: {n} ranks")))
        deadline = Deadline(options.start_timeout)
        if barrier:
            _await_slots(jobs, options, deadline)
        desk = stack.enter_context(closing(Desk(options, lambda number: ranks.get(number, number))))
        serve = Slot(desk.address, call.getvalue()).serve
        if frame is not None:
            stage = frame.repartition(n).mapInArrow(serve, "none boolean", barrier)
        else:
            empty = options.context.parallelize([], n)
            stage = (empty.barrier() if barrier else empty).mapPartitions(serve)
        jobs.submit(stage.collect)
        tasks = _await_tasks(desk, jobs, options, deadline)

        timeout = max(options.start_timeout, _SECONDS_TO_LOAD)
        venue = Venue(n, env=options.env, start_timeout=timeout, local=options.is_local)
        stack.enter_context(venue)
        for number, each in tasks.items():
            seated = pickle.dumps(partial(_on_rank, venue.ticket))
            desk.send(each, Start(number, options.env, seated))
        replies = Watch(desk, venue, tasks, ranks, on_report).replies(exit_timeout)
    results = [pickle.loads(replies[number]) for number in sorted(replies, key=ranks.__getitem__)]
    return unless_lost(results, desk.lost_output.summary())


def _on_rank(ticket: Ticket) -> bytes | None:
    def call() -> bytes:
        fn, args, kwargs = pickle.loads(given.common)
        return bytes(cloudpickle.dumps(fn(*args, **kwargs)))

    given = task.assignment()
    with Seat(ticket, given.worker, gpus=given.gpus) as seat:
        try:
            return seat.run(call)
        except CommError:
            return None


def _await_slots(jobs: SparkJobs, options: RunOptions, deadline: Deadline) -> None:
    """Spark would try a barrier stage again for ten minutes, in which it cannot be cancelled."""
    n, has_said = options.num_proc, options.verbose < 1
    while (slots := jobs.slots()) < n:
        if deadline.expired:
            raise jobs.shortage_error(0, n, deadline.timeout)
        if not has_said:
            has_said = True
            shortage = f"{n} ranks need {n} Spark tasks, but the cluster has room for {slots}"
            say([f"{shortage}: waiting up to {deadline.timeout:g} s for more executors"])
        deadline.pause(_SECONDS_BETWEEN_QUERIES)


def _await_tasks(
    desk: Desk, jobs: SparkJobs, options: RunOptions, deadline: Deadline
) -> dict[int, Task]:
    n, asked_at = options.num_proc, 0.0
    while len(tasks := {each.number: each for each in desk.tasks}) < n:
        if desk.next() is not None:
            continue
        if not jobs.running:
            raise jobs.error or NoTasksError(f"Spark ran {len(tasks)} of the {n} tasks")
        # The stages that compute a DataFrame may take hours, and are not a wait for room.
        if time.monotonic() - asked_at > _SECONDS_BETWEEN_QUERIES or deadline.expired:
            asked_at = time.monotonic()
            if jobs.running_tasks() > len(tasks):
                deadline = Deadline(options.start_timeout)
            elif deadline.expired:
                raise jobs.shortage_error(len(tasks), n, deadline.timeout)
    return tasks
