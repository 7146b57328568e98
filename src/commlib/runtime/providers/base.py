"""The interface between the driver and whatever starts its workers."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from commlib._rpc import Endpoint
from commlib.runtime import addresses
from commlib.runtime.events import Event
from commlib.runtime.job import Job
from commlib.runtime.output import OutputRelay
from commlib.settings import Settings


@dataclass(frozen=True)
class WorkerSpec:
    id: int
    """Never used again in the job. In a fixed job it is the rank."""
    host: str
    slot: int
    """No other living worker of the host has it."""
    slots: int
    """The number of slots among which the host's cores are divided."""
    command: Sequence[str]
    bind: bool
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added to the host's own environment. It holds the job's secret."""


class JobContext(NamedTuple):
    job: Job
    token: addresses.JoinToken
    report: Callable[[Event], None]
    """Gives the driver an event, from any thread."""
    output: OutputRelay


class Provider(ABC):
    """Starts and stops workers. It decides nothing, and reports what happens as events.

    The driver's thread calls every method but `discover`, so none may block for long.
    """

    context: JobContext
    loopback = False
    """Whether all workers are on this host, so that the driver listens only on loopback."""

    def listen(self, settings: Settings) -> tuple[socket.socket, list[Endpoint]]:
        """Open the port of the job's rendezvous server."""
        return addresses.listen(settings, remote=not self.loopback, local=False)

    def open(self, context: JobContext) -> None:
        self.context = context

    @abstractmethod
    def discover(self) -> Mapping[str, int]:
        """Return each host's slots, busy ones included, in the order in which ranks fill them.

        A fixed job calls it once, and an elastic job every second, on a thread of its own.
        """

    def locate(self, host: str, slot: int) -> tuple[str, int]:
        """Return a slot's machine and its local rank there, if a machine has several hosts."""
        return host, slot

    @abstractmethod
    def connect(self, host: str) -> None:
        """Have the host run `addresses.probe`, and report `HostReady` or `HostLost`."""

    def progress(self, host: str) -> str:
        """Say how far a host has come that is not ready at the start timeout."""
        return "it had not answered"

    def disconnect(self, host: str) -> None:  # noqa: B027
        """The host has no worker left, or was lost. `connect` may follow again."""

    @abstractmethod
    def start(self, worker: WorkerSpec) -> None:
        """Start a worker. Report `WorkerExited` when it ends, or else `StartFailed`."""

    def signal(self, workers: Sequence[WorkerSpec], number: int) -> None:  # noqa: B027
        """Send a signal to the workers, if there is a way to."""

    @abstractmethod
    def stop(self, workers: Sequence[WorkerSpec], number: int | None, grace: float) -> None:
        """Send the signal, kill what is left after `grace`, and report `WorkerReleased` for each.

        It is called for every worker that `start` got, also after its exit, and may be repeated.
        """

    def poll(self, now: float) -> None:  # noqa: B027
        """Called every 0.2 s at the latest, with a clock that stops while the driver does."""

    def close(self) -> None:  # noqa: B027
        """Kill whatever is left. It is always called, and may be repeated."""
