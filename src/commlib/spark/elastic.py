"""A function on ranks that come and go with Spark's executors."""

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, TextIO, TypeVar

from commlib._util.deadline import Deadline
from commlib.runtime.driver import run_job
from commlib.runtime.function import results
from commlib.runtime.scaling import Scaling, default_timeout
from commlib.spark.agent import run_task
from commlib.spark.options import RunOptions
from commlib.spark.provider import TaskProvider

_T = TypeVar("_T")

_SECONDS_BETWEEN_REQUESTS = 1.0
_SECONDS_TO_CLOSE = 10.0
_POLL_INTERVAL = 0.02


def run_elastic(
    fn: Callable[..., _T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    start_timeout: float | None = None,
    elastic_timeout: float | None = None,
    reset_limit: int | None = None,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: str | Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[_T]:
    """Call `fn(*args, **kwargs)` as an elastic job, on tasks of the active session.

    Args:
        fn: The function, which uses the elastic API. It is sent with cloudpickle.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        num_proc: The ranks to start with, by default Spark's default parallelism.
        min_num_proc: With fewer ranks than this the job waits. The default is `num_proc`.
        max_num_proc: The most ranks, by default `num_proc`.
        start_timeout: Seconds to wait until Spark runs `num_proc` tasks.
        elastic_timeout: Seconds to wait below the minimum, by default `HOROVOD_ELASTIC_TIMEOUT`
            or 600.
        reset_limit: How often the ranks may change, by default without limit.
        env, stdout, stderr, verbose, nics, prefix_output_with_timestamp: As for `run`.
        min_np, max_np: Horovod's older names for `min_num_proc` and `max_num_proc`.

    Returns:
        The results of the last ranks, in rank order.

    Raises:
        RankError: No rank was left to go on. It describes the first failure.
        CommTimeoutError: The job had too few tasks for `start_timeout` or `elastic_timeout`.
        CommError: The job passed its `reset_limit`.
        LostOutputError: The ranks finished, but some of their output could not be written.
        RuntimeError: There is no active SparkContext.
        TypeError: `fn` is not callable or cannot be pickled, or an option has the wrong type.
        ValueError: An option has a bad value.
    """
    options = RunOptions.of(num_proc, start_timeout, env, stdout, stderr, verbose, nics)
    most = max_np if max_num_proc is None else max_num_proc
    scaling = Scaling(
        n=options.num_proc,
        min_np=min_np if min_num_proc is None else min_num_proc,
        max_np=options.num_proc if most is None else most,
        timeout=default_timeout() if elastic_timeout is None else elastic_timeout,
        reset_limit=reset_limit,
    )
    job = options.job(fn, args, kwargs, scaling)
    with closing(_ElasticProvider(options, int(scaling.maximum))) as provider:
        provider.wait_for_tasks()
        result = run_job(job, provider)
    return results(result)


class _ElasticProvider(TaskProvider):
    """Keeps asking Spark for tasks until it has `most`.

    Each task is a Spark job of its own, since Spark ends all of a job's tasks once one has failed a
    few times.
    """

    def __init__(self, options: RunOptions, most: int) -> None:
        super().__init__(options, "commlib: an elastic rank")
        self._closed = threading.Event()
        # A thread, so that a JVM which is slow to answer does not hold up the driver.
        self._requests = threading.Thread(
            target=self._request_tasks, args=[most], name="commlib-spark", daemon=True
        )
        self._requests.start()

    def wait_for_tasks(self) -> None:
        """Return when there are as many as the job starts with."""
        wanted, deadline = self._options.num_proc, Deadline(self._options.start_timeout)
        while (count := len(self._tasks)) < wanted:
            if self._jobs.error is not None:
                raise self._jobs.error
            if deadline.expired:
                raise self._jobs.shortage_error(count, wanted, deadline.timeout)
            deadline.pause(0.05)

    def discover(self) -> dict[str, int]:
        tasks = self._tasks.values()
        return self._offer(sorted(tasks, key=lambda task: (task.machine, task.local_rank)))

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        try:
            self._requests.join(_SECONDS_TO_CLOSE)
            # First, or the waiting tasks would get the slots that the others are about to free.
            self._jobs.cancel_except(self._tasks.keys())
        finally:
            super().close()

    def _request_tasks(self, most: int) -> None:
        numbers = itertools.count()
        self._collect_keys()
        while self._jobs.running and not self._closed.wait(_POLL_INTERVAL):
            pass
        while not self._closed.is_set():
            # Each waiting task costs a thread. Doubling is what dynamic allocation does too.
            wanted = min(most, max(self._options.num_proc, 2 * len(self._tasks)))
            for number in itertools.islice(numbers, max(0, wanted - self._jobs.running)):
                self._jobs.submit(self._keys.with_tokens(partial(self._run_task, number)), number)
            self._closed.wait(_SECONDS_BETWEEN_REQUESTS)

    def _run_task(self, number: int) -> None:
        function = partial(run_task, self._keys.reported, number)
        self._options.context.parallelize([], 1).mapPartitions(function).collect()
