"""A Spark task: it connects to the driver, and is the runtime's agent for one slot.

Spark reuses its Python workers. A process of its own keeps a rank's variables, threads and GPU
memory from the tasks that follow. And since the task fails only if it cannot reach the driver, a
rank's failure never makes Spark run it again.
"""

import itertools
import os
import pickle
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from pyspark import TaskContext

from commlib._rpc import Channel
from commlib.errors import CommError
from commlib.runtime import addresses
from commlib.runtime.agent import Agent
from commlib.runtime.child import python_command
from commlib.runtime.process import ProcessSpec
from commlib.spark.executor_keys import find_token
from commlib.spark.protocol import TaskStarted
from commlib.spark.task import TaskInfo

# These would let the rank's code log in to the executor, and it has no use for them.
_SPARK_SECRETS = ("PYTHON_WORKER_FACTORY_SECRET", "PYSPARK_GATEWAY_SECRET")


def run_task(reported_keys: Any, number: int | None, rows: Iterable[Any]) -> Iterator[Any]:
    """Be the function of `mapPartitions` or `mapInArrow`. `number` defaults to the partition's."""
    if (token := find_token(reported_keys)) is None:
        return iter(())
    context, hostname = TaskContext.get(), socket.gethostname()
    gpus = list(gpu.addresses) if (gpu := context.resources().get("gpu")) else []
    info = TaskInfo(token, context.partitionId() if number is None else number, gpus)
    try:
        channel = addresses.dial_driver(token)
    except CommError as error:
        raise CommError(f"a Spark task on {hostname} cannot start a rank: {error}") from None
    channel.send(TaskStarted(info.number, hostname, addresses.own_identity(), gpus))
    _TaskAgent(channel, info, rows).serve()
    return iter(())


class _TaskAgent(Agent):
    def __init__(self, channel: Channel, info: TaskInfo, rows: Iterable[Any]) -> None:
        super().__init__(channel)
        self._info, self._rows = info, rows
        self._feeding = ExitStack()

    def serve(self) -> None:
        with self._feeding:
            super().serve()

    def threads(self, default: int) -> int:
        return int(TaskContext.get().cpus())

    def customize(self, spec: ProcessSpec) -> ProcessSpec:
        self._feeding.close()  # The slot's previous worker has ended.
        reader, writer = os.pipe()
        values = itertools.chain([self._info], self._rows, [None])
        feeder = threading.Thread(target=_feed, args=[values, writer], daemon=True)
        feeder.start()
        self._feeding.callback(feeder.join)
        self._feeding.callback(os.close, reader)
        return spec._replace(
            # The task's own Python and search path, which has the files of `addPyFile`.
            command=python_command("commlib.spark.task"),
            env={name: value for name, value in spec.env.items() if name not in _SPARK_SECRETS},
            stdin=reader,
        )


def _feed(values: Iterable[Any], descriptor: int) -> None:
    with suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
        for value in values:
            pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
            pipe.flush()
