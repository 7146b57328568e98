"""The process in which a Spark worker's models predict.

Spark reuses its workers. A framework reads its back end and the visible GPUs once, so one that was
loaded into a worker would keep those for the user's own functions, whatever the variables say.
"""

import os
import socket
import subprocess
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from commlib.runtime.child import python_command
from commlib.spark.common import frameworks
from commlib.spark.common.archive import Parts
from commlib.spark.task import take_stdin


class _Process:
    """It ends when its connection does, and so with the worker at the latest."""

    def __init__(self, env: dict[str, str], path: list[str]) -> None:
        self._started_with = env, path
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs:
            self._process = subprocess.Popen(
                # With the worker's search path, which has the files of `addPyFile`.
                python_command(__name__),
                env=env,
                stdin=theirs.fileno(),
            )

    def ask(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            answer, failure = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            raise RuntimeError(f"the model's process ended with status {status}") from None
        if failure:
            raise RuntimeError(f"the model failed in its own process:\n{failure}")
        return answer

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()

    def is_reusable(self, env: dict[str, str], path: list[str]) -> bool:
        return self._started_with == (env, path) and self._process.poll() is None


# Kept for the worker's next task, since a framework takes seconds to import.
_idle: list[_Process] = []


@contextmanager
def predicting(
    framework: str, variables: Mapping[str, str], objects: Parts
) -> Iterator[frameworks.Predict]:
    # Spark's tasks share a host, and each would claim all of a GPU's memory.
    env = {**variables, **os.environ, "CUDA_VISIBLE_DEVICES": ""}
    setting = env, list(map(str, sys.path))
    while _idle and not _idle[-1].is_reusable(*setting):
        _idle.pop().close()
    process = _idle.pop() if _idle else _Process(*setting)
    try:
        process.ask("load", framework, objects)
        yield lambda inputs: list(process.ask("predict", inputs))
        process.ask("forget")
    except BaseException:
        process.close()
        raise
    _idle.append(process)


def main() -> None:
    connection, loaded = Connection(take_stdin()), list[frameworks.Predict]()
    methods: dict[str, Any] = {
        "load": lambda name, objects: loaded.append(frameworks.load(name).predictor(objects)),
        "predict": lambda inputs: loaded[-1](inputs),
        "forget": loaded.clear,
    }
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            reply: tuple[Any, str | None]
            try:
                reply = methods[method](*arguments), None
            except Exception:
                reply = None, traceback.format_exc()
            connection.send(reply)
