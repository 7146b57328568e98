"""Workers on the driver's own host, whose agent is a thread of this process."""

import socket
import threading
from collections.abc import Mapping
from contextlib import suppress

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
        self._agent: _LocalAgentChannel | None = None

    def discover(self) -> Mapping[str, int]:
        return {self.this_host: (self.job.scaling and self.job.scaling.max_np) or self.job.n}

    def connect(self, host: str) -> None:
        if self._agent is None or self._agent.closed:
            self._join_agent()
            self._agent = _LocalAgentChannel()
            self.attach(host, self._agent)
        self.prepare(host)

    def stdin(self, worker: WorkerSpec) -> protocol.Stdin:
        return "inherited" if worker.id == 0 else "none"

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._join_agent()

    def _join_agent(self) -> None:
        if self._agent is not None:
            self._agent.close()
            self._agent.thread.join()


class _LocalAgentChannel(Channel):
    """The channel to an agent on a new thread. Once it is closed, the agent kills its workers."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        serve = Agent(Channel(theirs)).serve
        self.thread = threading.Thread(target=serve, name="commlib-agent", daemon=True)
        self.thread.start()

    def close(self) -> None:
        # Closing would not be enough if the program has forked since, as the fork has it open too.
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        super().close()
