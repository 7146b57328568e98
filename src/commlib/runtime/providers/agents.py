"""The base of every provider whose hosts run an agent."""

import math
import signal
import socket
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from commlib._rpc import Channel, Message, Server
from commlib._util.deadline import Deadline
from commlib.runtime import protocol
from commlib.runtime.events import HostLost, WorkerReleased
from commlib.runtime.providers.base import Provider, WorkerSpec
from commlib.runtime.providers.connection import AgentConnection, start_message

_SECONDS_TO_SUSPEND = 1.0


class AgentProvider(Provider):
    """A subclass starts the agents, or lets them dial `listener`, and calls `attach` or `adopt`."""

    lost_reason = "its agent has ended"

    def __init__(self, listener: socket.socket | None = None, key: bytes = b"") -> None:
        # Only the server's thread changes these two.
        self._agents: dict[str, AgentConnection] = {}
        self._by_channel: dict[Channel, AgentConnection] = {}
        self.server = Server(self._on_message, self._on_close)
        if listener is not None:
            self.server.listen(listener, key)

    def adopt(self, host: str, channel: Channel) -> None:
        """On the server's thread: make a channel that the server has the agent of `host`."""
        self._agents[host] = self._by_channel[channel] = AgentConnection(host, channel)

    def attach(self, host: str, channel: Channel) -> None:
        """From any thread: make a channel that needs no handshake the agent of `host`."""

        def serve() -> None:
            self.adopt(host, channel)
            self.server.attach(channel)

        self.server.call(serve)

    def prepare(self, host: str) -> None:
        """Have a host's agent find its route to the driver."""
        timeout = self.heartbeat_timeout(host)
        self._with_agent(
            host,
            lambda agent: agent.prepare(self.context, timeout),
            lambda: self.context.report(HostLost(host, self.lost_reason)),
        )

    def drop(self, host: str) -> None:
        """Close the connection to an agent, which then kills its workers and ends."""
        self._with_agent(host, self._forget)

    def on_message(self, channel: Channel, message: Message) -> None:
        """Called on the server's thread, for a channel that is not an agent's."""

    def on_close(self, channel: Channel) -> None:
        """Called on the server's thread, when any channel has closed."""

    def explain_loss(self, host: str) -> str:
        """Say why the connection to an agent has ended."""
        return self.lost_reason

    def heartbeat_timeout(self, host: str) -> float:
        """Return how long the driver and an agent let each other be silent."""
        return math.inf

    def stdin(self, worker: WorkerSpec) -> protocol.Stdin:
        return "none"

    def connect(self, host: str) -> None:
        self.prepare(host)

    def start(self, worker: WorkerSpec) -> None:
        message = start_message(worker, self.stdin(worker), self.context.job.call is not None)
        self._with_agent(
            worker.host,
            lambda agent: agent.start(message),
            lambda: self.context.report(HostLost(worker.host, self.lost_reason)),
        )

    def signal(self, workers: Sequence[WorkerSpec], number: int) -> None:
        # To every agent, since one with no worker must also know that the driver is suspended.
        ids, agents = _by_host(workers), list(self._agents.values())
        for agent in agents:
            agent.signal_sent.clear()
            # Through the server's thread, so that it follows the workers' start.
            message = protocol.SendSignal(ids[agent.host], int(number))
            self.server.call(partial(agent.channel.send, message))
        if number == signal.SIGSTOP:  # This process is about to stop too, with all of its threads.
            deadline = Deadline(_SECONDS_TO_SUSPEND)
            while not (all(agent.signal_sent.is_set() for agent in agents) or deadline.expired):
                deadline.pause(0.002)

    def stop(self, workers: Sequence[WorkerSpec], number: int | None, grace: float) -> None:
        def release(ids: list[int]) -> None:
            for worker in ids:
                self.context.report(WorkerReleased(worker))

        for host, ids in _by_host(workers).items():
            stop = partial(AgentConnection.stop, workers=ids, number=number, grace=grace)
            self._with_agent(host, stop, partial(release, ids))

    def poll(self, now: float) -> None:
        def poll_agents() -> None:
            for agent in list(self._agents.values()):
                agent.poll(now)
                if agent.trouble is not None:
                    self.server.drop(agent.channel)

        # Each wake-up of the server's thread takes a core from some worker.
        if any(agent.needs_poll(now) for agent in list(self._agents.values())):
            self.server.call(poll_agents)

    def close(self) -> None:
        self.server.close()
        while self._agents:
            self._agents.popitem()[1].close()

    def _with_agent(
        self,
        host: str,
        action: Callable[[AgentConnection], None],
        otherwise: Callable[[], None] = lambda: None,
    ) -> None:
        def act() -> None:
            if (agent := self._agents.get(host)) is None:
                return otherwise()
            try:
                action(agent)
            except Exception as error:
                # The driver waits for an event, which is then the loss of the host.
                agent.trouble = str(error) or repr(error)

        self.server.call(act)

    def _forget(self, agent: AgentConnection) -> None:
        del self._agents[agent.host], self._by_channel[agent.channel]
        agent.close()
        self.server.drop(agent.channel)

    def _on_message(self, channel: Channel, message: Message) -> None:
        if agent := self._by_channel.get(channel):
            agent.handle(message)
        else:
            self.on_message(channel, message)

    def _on_close(self, channel: Channel) -> None:
        if agent := self._by_channel.get(channel):
            self._forget(agent)
            agent.report_loss(agent.trouble or self.explain_loss(agent.host))
        self.on_close(channel)


def _by_host(workers: Sequence[WorkerSpec]) -> dict[str, list[int]]:
    ids = defaultdict(list)
    for worker in workers:
        ids[worker.host].append(worker.id)
    return ids
