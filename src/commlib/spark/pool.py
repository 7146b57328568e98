"""Spark's tasks as the hosts of an elastic job.

Each task is a Spark job of its own, since Spark ends all of a job's tasks once one has failed a few
times. And each counts as a host with one slot, since any task of a machine may go without the rest.
"""

import itertools
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.runtime.elastic import Worker, work
from commlib.runtime.elastic.pool import unanswered
from commlib.spark.desk import Desk, Gone, Task
from commlib.spark.jobs import SparkJobs
from commlib.spark.messages import Ended, Hello, Reply, Start, Stop
from commlib.spark.options import RunOptions
from commlib.spark.slot import Slot

_NAP = 0.05
_SECONDS_BETWEEN_REQUESTS = 1.0
_SECONDS_TO_CLOSE = 10.0


@dataclass
class _Post:
    """A task, and the worker that it runs."""

    task: Task
    local_rank: int
    worker: int | None = None
    done: Callable[[bytes | BaseException], None] | None = None
    reply: bytes | None = None
    time_to_exit: Deadline | None = None

    def finish(self, otherwise: bytes | BaseException) -> None:
        done, self.done = self.done, None
        if done is not None:
            done(otherwise if self.reply is None else self.reply)


class TaskPool:
    """The `Pool` of an elastic job. It keeps asking Spark for tasks until it has `most`."""

    def __init__(self, options: RunOptions, most: int) -> None:
        self._options, self._most = options, most
        self._exit_timeout = options.exit_timeout
        self._jobs = SparkJobs(options.context, "commlib: an elastic rank")
        self._desk = Desk(options)
        self.lost_output = self._desk.lost_output
        self._posts: dict[str, _Post] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        # Two, so that a JVM which is slow to answer holds up no news of a death.
        self._threads = [
            threading.Thread(target=target, name="commlib-spark", daemon=True)
            for target in (self._listen, self._request)
        ]
        for thread in self._threads:
            thread.start()

    def await_tasks(self) -> None:
        """Return when there are as many as the job starts with."""
        deadline = Deadline(self._options.start_timeout)
        while (count := len(self._posts)) < self._options.num_proc:
            if self._jobs.error is not None:
                raise self._jobs.error
            if deadline.expired:
                raise self._jobs.shortage_error(count, self._options.num_proc, deadline.timeout)
            deadline.pause(_NAP)

    def discover(self) -> dict[str, int]:
        with self._lock:
            return dict.fromkeys(self._posts, 1)

    def start(
        self, worker: Worker, call: bytes, done: Callable[[bytes | BaseException], None]
    ) -> None:
        with self._lock:
            if (post := self._posts.get(worker.host)) is None:
                raise CommError("Spark has ended that task")
            post.worker, post.done, post.reply, post.time_to_exit = worker.id, done, None, None
            worker = worker._replace(env=worker.env | self._place(post))
        program = pickle.dumps(partial(work, worker, call))
        self._desk.send(post.task, Start(worker.id, worker.env, program))

    def stop(self, worker: Worker) -> None:
        with self._lock:
            if (post := self._posts.get(worker.host)) and post.worker == worker.id:
                post.worker = post.done = None
                self._desk.send(post.task, Stop(last=False))

    def close(self) -> None:
        self._closed.set()
        try:
            for thread in self._threads:
                thread.join(_SECONDS_TO_CLOSE)
            # First, or they would get the slots that the others are about to leave.
            self._jobs.cancel_except({task.number for task in self._desk.tasks})
        finally:
            self._desk.close()
            self._jobs.close()

    def _place(self, post: _Post) -> dict[str, str]:
        """Return the variables of its place on its machine, which the driver takes for a host."""
        rank, size = str(post.local_rank), str(max(self._local_ranks(post.task.host)) + 1)
        return {
            "LOCAL_RANK": rank,
            "LOCAL_WORLD_SIZE": size,
            "HOROVOD_LOCAL_RANK": rank,
            "HOROVOD_LOCAL_SIZE": size,
            "HOROVOD_HOSTNAME": post.task.host,
        }

    def _local_ranks(self, host: str) -> set[int]:
        return {post.local_rank for post in self._posts.values() if post.task.host == host}

    def _request(self) -> None:
        while not self._closed.is_set():
            # Each waiting task costs a thread. Doubling is what dynamic allocation does too.
            wanted = min(self._most, max(self._options.num_proc, 2 * len(self._posts)))
            for number in itertools.islice(self._numbers, max(0, wanted - self._jobs.running)):
                self._jobs.submit(partial(self._hold_a_slot, number), number)
            self._closed.wait(_SECONDS_BETWEEN_REQUESTS)

    def _hold_a_slot(self, number: int) -> None:
        serve = Slot(self._desk.address, number=number).serve
        self._options.context.parallelize([], 1).mapPartitions(serve).collect()

    def _listen(self) -> None:
        while not self._closed.is_set():
            event = self._desk.next()
            with self._lock:
                if event is not None:
                    self._hear(*event)
                for post in self._posts.values():
                    if post.reply and post.time_to_exit and post.time_to_exit.expired:
                        post.finish(post.reply)

    def _hear(self, task: Task, message: object) -> None:
        if isinstance(message, Hello):
            # Spark tries a task again if its executor is cut off, which leaves the line open.
            for post in list(self._posts.values()):
                if post.task.number == task.number:
                    self._desk.send(post.task, Stop(last=True))
                    self._remove(post)
            taken = self._local_ranks(task.host)
            self._posts[_name(task)] = _Post(task, min(set(range(len(taken) + 1)) - taken))
        elif (found := self._posts.get(_name(task))) is None or found.task is not task:
            pass
        elif isinstance(message, Gone):
            self._remove(found)
        elif isinstance(message, Reply) and message.worker == found.worker:
            found.reply, found.time_to_exit = message.data, Deadline(self._exit_timeout)
        elif isinstance(message, Ended) and message.worker == found.worker:
            found.finish(unanswered(message.pid, message.code))

    def _remove(self, post: _Post) -> None:
        del self._posts[_name(post.task)]
        post.finish(CommError("its Spark task was killed, or lost its executor"))


def _name(task: Task) -> str:
    return f"task {task.number} of {task.host}"
