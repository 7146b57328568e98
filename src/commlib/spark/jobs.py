"""Spark jobs that run beside the caller, and can be cancelled without touching its others."""

import threading
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress

from py4j.protocol import Py4JError
from pyspark import SparkContext

from commlib._util.deadline import Deadline
from commlib.errors import CommTimeoutError
from commlib.spark import _compat

_SECONDS_TO_FINISH = 2.0
_SECONDS_TO_CANCEL = 30.0


class SparkJobs:
    def __init__(self, context: SparkContext, description: str) -> None:
        self.error: Exception | None = None
        """That of the last action to fail."""
        self._context = context
        self._scala = _compat.scala_context(context)
        self._description = description
        # A tag and not a group, so that the caller's group, as of a notebook's cell, still holds.
        self._tag = f"commlib-{uuid.uuid4().hex}"
        self._properties = self._scala.getLocalProperties().clone()
        self._threads: dict[int, threading.Thread] = {}

    @property
    def running(self) -> int:
        return sum(thread.is_alive() for thread in self._threads.values())

    def submit(self, action: Callable[[], object], number: int = 0) -> None:
        """Run the action on a thread. No two that run have the same `number`."""

        def perform() -> None:
            try:
                self._scala.setLocalProperties(self._properties.clone())
                self._context.addJobTag(self._tag)
                self._context.addJobTag(f"{self._tag}-{number}")
                self._context.setJobDescription(self._description)
                action()
            except Exception as error:
                self.error = error
            finally:
                _compat.close_thread_connection(self._context)

        thread = threading.Thread(target=perform, name="commlib-spark", daemon=True)
        thread.start()
        living = {key: each for key, each in self._threads.items() if each.is_alive()}
        self._threads = living | {number: thread}

    def slots(self) -> int:
        """Return how many tasks the cluster's executors can run at once."""
        profile = self._scala.resourceProfileManager().defaultResourceProfile()
        return int(self._scala.maxNumConcurrentTasks(profile))

    def executors(self) -> int:
        """Return their number. The driver counts as one."""
        return len(self._scala.statusTracker().getExecutorInfos())

    def running_tasks(self) -> int:
        tracker = self._context.statusTracker()
        jobs = map(tracker.getJobInfo, self._scala.statusTracker().getJobIdsForTag(self._tag))
        stages = map(tracker.getStageInfo, {each for job in jobs if job for each in job.stageIds})
        return sum(stage.numActiveTasks for stage in stages if stage)

    def shortage_error(self, started: int, wanted: int, timeout: float) -> CommTimeoutError:
        slots = self.slots()
        advice = (
            "Other jobs may be using that."
            if slots >= wanted
            else "Lower num_proc or spark.task.cpus, or add executors."
        )
        return CommTimeoutError(
            f"{wanted} ranks need {wanted} Spark tasks at once, but {started} ran after the start "
            f"timeout of {timeout:g} s, and the cluster has room for {slots}. {advice}"
        )

    def cancel_except(self, numbers: Collection[int]) -> None:
        for number in self._threads.keys() - numbers:
            self._cancel(f"{self._tag}-{number}")

    def close(self) -> None:
        """Cancel those that do not end by themselves, which Spark logs as failures."""
        grace, deadline = Deadline(_SECONDS_TO_FINISH), Deadline(_SECONDS_TO_CANCEL)
        while self.running and not deadline.expired:
            if grace.expired:
                # Repeatedly, since a query submits a job for each of its stages.
                self._cancel(self._tag)
            deadline.pause(0.01)

    def _cancel(self, tag: str) -> None:
        with suppress(Py4JError, OSError):  # A context that has stopped has no jobs.
            self._scala.cancelJobsWithTag(tag)
