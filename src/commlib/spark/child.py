"""A rank's process, as its Spark task sees it.

Spark reuses its Python workers. A process of its own keeps a rank's variables, threads and GPU
memory from the tasks that follow, and can be killed without Spark running the task again.
"""

import fcntl
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

from commlib.runtime import sessions
from commlib.runtime.environment import rank_environment
from commlib.runtime.watchdog import Watchdog
from commlib.spark.messages import Ended, Output, Start
from commlib.spark.task import Assignment

# With the worker's search path, which has the files of `addPyFile`.
_BOOTSTRAP = (
    "import sys; line, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from commlib.spark.task import main; main(int(line))"
)
# These would let the rank's code log in to the executor, and it has no use for them.
_SPARKS_SECRETS = ("PYTHON_WORKER_FACTORY_SECRET", "PYSPARK_GATEWAY_SECRET")


class Child:
    def __init__(
        self, start: Start, common: bytes, gpus: list[str], cpus: int, rows: Iterable[Any]
    ) -> None:
        self._worker = start.worker
        env = rank_environment(start.env, cpus)
        with ExitStack() as held, ExitStack() as given:
            ours, theirs = socket.socketpair()
            given.enter_context(theirs)
            self._connection = held.enter_context(Connection(ours.detach()))
            (out, stdout), (err, stderr), (rows_in, rows_out) = os.pipe(), os.pipe(), os.pipe()
            for descriptor in stdout, stderr, rows_in:
                given.callback(os.close, descriptor)
            for descriptor in out, err:
                os.set_blocking(descriptor, False)
                held.callback(os.close, descriptor)
            self._outputs = {out: 0, err: 1}
            feeder = threading.Thread(target=_feed, args=[rows, rows_out], daemon=True)
            feeder.start()
            held.callback(feeder.join)

            watchdog = Watchdog()  # Spark ends a task with SIGKILL.
            held.callback(watchdog.dismiss)
            watchdog.expect(stdout)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *map(str, sys.path)],
                env={name: value for name, value in env.items() if name not in _SPARKS_SECRETS},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno(), rows_in],
                start_new_session=True,
            )
            watchdog.guard(self._process.pid)
            held.callback(self._process.poll)
            held.callback(sessions.kill, {self._process.pid})
            self._held = held.pop_all()
        self._listening = True
        self.tell(Assignment(start.worker, gpus, start.call, common, rows_in))

    def watch(self, poller: select.poll) -> None:
        for descriptor in (*self._outputs, *[self._connection.fileno()] * self._listening):
            poller.register(descriptor, select.POLLIN)

    def tell(self, message: object) -> None:
        with suppress(ConnectionError):  # `news` will say that it has ended.
            self._connection.send(message)

    def news(self) -> Iterator[object]:
        """Yield what it has written and said. Ended comes last."""
        # Left unreaped, it keeps its session's number until all in that session are killed.
        exit = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        for pipe, which in list(self._outputs.items()):
            with suppress(BlockingIOError):
                if data := os.read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)):
                    yield Output(self._worker, which, data)
                else:
                    del self._outputs[pipe]
        try:
            while self._listening and self._connection.poll():
                yield self._connection.recv()
        except (EOFError, OSError):
            self._listening = False
        if exit is not None:
            code = exit.si_status if exit.si_code == os.CLD_EXITED else -exit.si_status
            yield Ended(self._worker, self._process.pid, code)

    def close(self) -> None:
        """Kill it, and whatever it has started."""
        self._held.close()


def _feed(rows: Iterable[Any], descriptor: int) -> None:
    with suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
        for batch in rows:
            pickle.dump(batch, pipe, pickle.HIGHEST_PROTOCOL)
        pickle.dump(None, pipe)
