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

from commlib.spark.common import frameworks
from commlib.spark.common.archive import Parts

# With the worker's search path, which has the files of `addPyFile`.
_BOOTSTRAP = (
    "import sys; line, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from commlib.spark.common.predictor import main; main(int(line))"
)


class _Process:
    """It ends when its connection does, and so with the worker at the latest."""

    def __init__(self, env: dict[str, str], path: list[str]) -> None:
        self._setting = env, path
        ours, theirs = socket.socketpair()
        self._connection = Connection(ours.detach())
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *path],
                env=env,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def ask(self, verb: str, *arguments: Any) -> Any:
        try:
            self._connection.send((verb, arguments))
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

    def suits(self, env: dict[str, str], path: list[str]) -> bool:
        return self._setting == (env, path) and self._process.poll() is None


# Kept for the worker's next task, since a framework takes seconds to import.
_idle: list[_Process] = []


@contextmanager
def predicting(
    framework: str, variables: Mapping[str, str], objects: Parts
) -> Iterator[frameworks.Predict]:
    # Spark's tasks share a host, and each would claim all of a GPU's memory.
    env = {**variables, **os.environ, "CUDA_VISIBLE_DEVICES": ""}
    setting = env, list(map(str, sys.path))
    while _idle and not _idle[-1].suits(*setting):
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


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection, loaded = Connection(descriptor), list[frameworks.Predict]()
    verbs: dict[str, Any] = {
        "load": lambda name, objects: loaded.append(frameworks.load(name).predictor(objects)),
        "predict": lambda inputs: loaded[-1](inputs),
        "forget": loaded.clear,
    }
    with suppress(EOFError, ConnectionError):
        while True:
            verb, arguments = connection.recv()
            reply: tuple[Any, str | None]
            try:
                reply = verbs[verb](*arguments), None
            except Exception:
                reply = None, traceback.format_exc()
            connection.send(reply)
