"""A function on a fixed number of ranks, each under one task of a barrier stage."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Any, TextIO, TypeVar

from commlib._util.deadline import Deadline
from commlib._util.log import logger
from commlib.errors import CommError, CommTimeoutError
from commlib.runtime.driver import run_job
from commlib.runtime.function import results
from commlib.runtime.providers.base import WorkerSpec
from commlib.runtime.providers.cluster import gpu_variables
from commlib.spark.agent import run_task
from commlib.spark.options import RunOptions
from commlib.spark.provider import Task, TaskProvider

_T = TypeVar("_T")

_SECONDS_BETWEEN_QUERIES = 0.5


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
    """Call `fn(*args, **kwargs)` on `num_proc` ranks, each under a task of the active session.

    Args:
        fn: The function, which calls `init` itself. It is sent with cloudpickle.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        num_proc: The number of ranks, by default Spark's default parallelism.
        start_timeout: Seconds to wait until Spark runs all the tasks, by default
            `HOROVOD_SPARK_START_TIMEOUT` or 600.
        env: Variables for the ranks.
        stdout: Where the ranks' standard output goes, by default the driver's.
        stderr: The same for their standard error.
        verbose: 0 is silent about a wait for executors, and 2 logs more.
        nics: The network interfaces to use.
        use_mpi, use_gloo, extra_mpi_args, prefix_output_with_timestamp, executable: Horovod's
            options, which have no effect.

    Returns:
        The results in rank order.

    Raises:
        RankError: A rank raised, exited or was killed. It describes the first failure.
        CommTimeoutError: Spark did not run all the tasks within `start_timeout`.
        CommError: A task could not start its rank.
        LostOutputError: The ranks finished, but some of their output could not be written.
        RuntimeError: There is no active SparkContext.
        TypeError: `fn` is not callable or cannot be pickled, or an option has the wrong type.
        ValueError: An option has a bad value.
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
    job = options.job(fn, args, kwargs)
    with closing(_StageProvider(options, f"commlib: {job.n} ranks", on_report)) as provider:
        provider.start_tasks(frame)
        result = run_job(job, provider)
    return results(result)


class _StageProvider(TaskProvider):
    """The tasks of one stage. Ranks go machine by machine, and then by partition."""

    _by_machine: dict[str, list[Task]]
    _deadline: Deadline

    def start_tasks(self, frame: Any) -> None:
        """Return when all are connected. Each gets a partition of `frame`, if there is one."""
        options, n = self._options, self._options.num_proc
        self._deadline = Deadline(options.start_timeout)
        # Spark refuses barrier stages under dynamic allocation. The ranks wait in init anyway.
        barrier = not options.allocates_dynamically
        if barrier:
            self._wait_for_slots(self._deadline)
        function = partial(run_task, self._keys.reported, None)
        if frame is not None:
            stage = frame.repartition(n).mapInArrow(function, "none boolean", barrier)
        else:
            empty = options.context.parallelize([], n)
            stage = (empty.barrier() if barrier else empty).mapPartitions(function)
        self._collect_keys()
        self._wait(self._is_idle)
        self._by_machine = {}
        for _, task in sorted(self._run_stage(stage).items()):
            neighbours = self._by_machine.setdefault(task.machine, [])
            neighbours.append(task._replace(local_rank=len(neighbours)))

    def discover(self) -> dict[str, int]:
        return self._offer(task for tasks in self._by_machine.values() for task in tasks)

    def start(self, worker: WorkerSpec) -> None:
        neighbours = self._by_machine[self._offered[worker.host].machine]
        gpus = gpu_variables(task.gpus for task in neighbours)
        super().start(dataclasses.replace(worker, env={**worker.env, **gpus}))

    def _wait_for_slots(self, deadline: Deadline) -> None:
        """Spark would retry a barrier stage for ten minutes, in which it cannot be cancelled."""
        n, should_warn = self._options.num_proc, self._options.verbose >= 1
        while (slots := self._jobs.slots()) < n:
            if deadline.expired:
                raise self._jobs.shortage_error(0, n, deadline.timeout)
            if should_warn:
                should_warn = False
                logger.warning(
                    f"{n} ranks need {n} Spark tasks, but the cluster has room for {slots}: "
                    f"waiting up to {deadline.timeout:g} s for more executors"
                )
            deadline.pause(_SECONDS_BETWEEN_QUERIES)

    def _run_stage(self, stage: Any) -> dict[int, Task]:
        """Return its tasks. It runs again whenever one of them is on an executor that is new."""
        jobs, keys, n = self._jobs, self._keys, self._options.num_proc
        retries: Deadline | None = None
        while not (retries and retries.expired):
            jobs.submit(keys.with_tokens(stage.collect))
            self._wait(lambda: len(self._tasks) == n or keys.has_new_key or not jobs.running)
            if len(tasks := self._tasks) == n:
                return tasks
            if not keys.has_new_key:
                raise jobs.error or NoTasksError(f"Spark ran {len(tasks)} of the {n} tasks")
            logger.info("a task is on a new executor, so the stage runs again")
            self._wait(self._is_idle)
            retries = retries or Deadline(self._options.start_timeout)
        raise CommTimeoutError(
            f"for the start timeout of {retries.timeout:g} s, Spark kept moving the {n} tasks to "
            "new executors, each of which makes them start again"
        )

    def _is_idle(self) -> bool:
        """Dismiss the tasks that are connected, and tell whether Spark's job has ended."""
        for task in (tasks := self._tasks).values():
            self.server.call(partial(self.server.drop, task.channel))
        if tasks or self._jobs.running:
            return False
        if self._jobs.error is not None:
            raise self._jobs.error
        return True

    def _wait(self, is_over: Callable[[], bool]) -> None:
        """Wait for Spark's tasks, until they have had no room for the start timeout."""
        jobs, n, asked_at = self._jobs, self._options.num_proc, 0.0
        while not is_over():
            # The stages that compute a DataFrame may take hours, and do not count as waiting.
            if time.monotonic() - asked_at > _SECONDS_BETWEEN_QUERIES or self._deadline.expired:
                asked_at, connected = time.monotonic(), len(self._tasks)
                if jobs.running_tasks() > connected:
                    self._deadline = Deadline(self._deadline.timeout)
                elif self._deadline.expired and not is_over():
                    raise jobs.shortage_error(connected, n, self._deadline.timeout)
            time.sleep(0.02)
