"""Spark's tasks as a provider of workers.

The driver cannot reach a task, so each task connects to it. Each counts as a host with one slot,
since any task of a machine may end without the others.
"""

import dataclasses
import pickle
import queue
import signal
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from commlib._rpc import Channel, Message
from commlib._util.deadline import Deadline
from commlib.runtime.addresses import JoinToken
from commlib.runtime.events import Event, HostLost, WorkerExited
from commlib.runtime.job import settings_of
from commlib.runtime.providers.agents import AgentProvider
from commlib.runtime.providers.base import JobContext, WorkerSpec
from commlib.runtime.providers.cluster import MachineNames
from commlib.spark import protocol
from commlib.spark.executor_keys import ExecutorKeys
from commlib.spark.jobs import SparkJobs
from commlib.spark.options import RunOptions

_KEYS_JOB = -1


class Task(NamedTuple):
    number: int
    machine: str
    local_rank: int
    gpus: list[str]
    channel: Channel

    @property
    def host(self) -> str:
        return f"task {self.number} of {self.machine}"


class _Result(NamedTuple):
    """Of a worker whose function has returned, and whose process has not ended yet."""

    host: str
    reply: bytes
    exit_deadline: Deadline


class TaskProvider(AgentProvider):
    """A subclass asks Spark for the tasks. `on_report` gets what ranks pass to `task.report`."""

    lost_reason = "its Spark task was killed, or lost its executor"

    def __init__(
        self, options: RunOptions, description: str, on_report: Callable[[Any], None] | None = None
    ) -> None:
        self.loopback = options.is_local
        self._options, self._on_report = options, on_report
        self._jobs = SparkJobs(options.context, description)
        # The tasks that are connected, by number. It is replaced and never changed in place.
        self._tasks: dict[int, Task] = {}
        # Every task that was ever offered to the driver, by host.
        self._offered: dict[str, Task] = {}
        self._machines = MachineNames()
        self._report_parts: dict[Channel, list[bytes]] = defaultdict(list)
        self._reports: queue.SimpleQueue[tuple[Channel, bytes]] = queue.SimpleQueue()
        self._workers: dict[int, WorkerSpec] = {}  # By task, its latest.
        self._results: dict[int, _Result] = {}  # By worker.

        settings = settings_of(options.env)
        self._exit_timeout = settings.timeout
        listener, endpoints = self.listen(settings)
        token = JoinToken.new(endpoints, settings)
        self._keys = ExecutorKeys(options.context, token)
        super().__init__(listener, token.secret)

    def open(self, context: JobContext) -> None:
        def report(event: Event) -> None:
            # A result is kept even if the process then crashes, is killed, or loses its executor.
            if isinstance(event, WorkerExited) and event.worker in self._results:
                event = dataclasses.replace(
                    event, code=0, reply=self._results.pop(event.worker).reply
                )
            elif isinstance(event, HostLost):
                for worker, result in list(self._results.items()):
                    if result.host == event.host:
                        report(WorkerExited(worker, 0, 0))
            context.report(event)

        super().open(context._replace(report=report))

    def locate(self, host: str, slot: int) -> tuple[str, int]:
        return self._offered[host].machine, self._offered[host].local_rank

    def start(self, worker: WorkerSpec) -> None:
        self._workers[self._offered[worker.host].number] = worker
        super().start(worker)

    def poll(self, now: float) -> None:
        super().poll(now)
        for worker in self._workers.values():
            if (result := self._results.get(worker.id)) and result.exit_deadline.expired:
                self.signal([worker], signal.SIGKILL)
        while self._on_report is not None and not self._reports.empty():
            channel, data = self._reports.get()
            self._on_report(pickle.loads(data))
            channel.send(protocol.Handled())

    def close(self) -> None:
        """Return when the tasks have killed their ranks and ended, unless they do not answer."""
        try:
            super().close()
        finally:
            self._jobs.close()

    def on_message(self, channel: Channel, message: Message) -> None:
        match message:
            case protocol.TaskStarted():
                self._add_task(channel, message)
            case protocol.ReportPart(data):
                self._report_parts[channel].append(data)
            case protocol.ReportEnd():
                self._reports.put((channel, b"".join(self._report_parts.pop(channel))))
            case protocol.FunctionReturned(number):
                worker, reply = self._workers[number], b"".join(self._report_parts.pop(channel))
                self._results[worker.id] = _Result(worker.host, reply, Deadline(self._exit_timeout))
                channel.send(protocol.Handled())

    def on_close(self, channel: Channel) -> None:
        self._report_parts.pop(channel, None)
        self._tasks = {n: task for n, task in self._tasks.items() if task.channel is not channel}

    def _collect_keys(self) -> None:
        """Begin a short Spark job, after which few tasks will lack a token."""
        tasks = max(self._options.num_proc, self._jobs.executors())
        self._jobs.submit(partial(self._keys.collect, tasks), _KEYS_JOB)

    def _offer(self, tasks: Iterable[Task]) -> dict[str, int]:
        """Return the result of `discover` for these tasks."""
        hosts = {task.host: task for task in tasks}
        self._offered.update(hosts)
        return dict.fromkeys(hosts, 1)

    def _add_task(self, channel: Channel, started: protocol.TaskStarted) -> None:
        # Spark runs a task again if its executor is cut off, which leaves the connection open.
        if earlier := self._tasks.get(started.number):
            self.server.drop(earlier.channel)
        machine = self._machines.name(started.hostname, started.identity)
        taken = {task.local_rank for task in self._tasks.values() if task.machine == machine}
        local_rank = min(set(range(len(taken) + 1)) - taken)
        task = Task(started.number, machine, local_rank, started.gpus, channel)
        self.adopt(task.host, channel)
        self._tasks = self._tasks | {task.number: task}
