"""Workers on the driver's own host, whose agent is a thread of this process."""

import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from commlib._rpc import Channel
from commlib.runtime import protocol
from commlib.runtime.agent import Agent
from commlib.runtime.job import Job
from commlib.runtime.providers.agents import AgentProvider
from commlib.runtime.providers.base import WorkerSpec


class LocalProvider(AgentProvider):
    loopback = True

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.this_host = socket.gethostname()
        self._agent_thread: threading.Thread | None = None
        self._cleanup = ExitStack()

    def discover(self) -> Mapping[str, int]:
        return {self.this_host: (self.job.scaling and self.job.scaling.max_np) or self.job.n}

    def connect(self, host: str) -> None:
        if self._agent_thread is None:
            ours, theirs = socket.socketpair()
            agent = Agent(Channel(theirs))
            self._agent_thread = threading.Thread(
                target=agent.serve, name="commlib-agent", daemon=True
            )
            self._agent_thread.start()
            self._cleanup.callback(self._agent_thread.join)
            self._cleanup.callback(_shut_down, ours.dup())
            self.attach(host, Channel(ours))
        self.prepare(host)

    def stdin(self, worker: WorkerSpec) -> protocol.Stdin:
        return "inherited" if worker.id == 0 else "none"

    def close(self) -> None:
        with self._cleanup:
            super().close()


def _shut_down(connection: socket.socket) -> None:
    # Closing would not be enough if the program has forked since, as the fork has it open too.
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
