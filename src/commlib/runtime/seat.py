"""A worker's side of a job whose processes a cluster manager started. `venue` is the driver's."""

import os
import pickle
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from commlib._rpc import Endpoint
from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.rendezvous import variables
from commlib.runtime import addresses
from commlib.runtime.environment import SECRET, lent
from commlib.runtime.old_channel import Channel, Frame, Kind
from commlib.runtime.setbacks import Setback, attempt
from commlib.runtime.worker import Raised

_T = TypeVar("_T")

_SECONDS_TO_DELIVER = 10.0
_LARGEST_REPORT = 1 << 20


@dataclass(frozen=True)
class Ticket:
    """Admits a worker. It holds the job's secret, so send it as an argument, never as a variable
    or a setting: cluster managers log those.
    """

    hub: addresses.JoinToken = field(repr=False)
    desk_port: int
    start_timeout: float


class Arrival(NamedTuple):
    """What a worker says of itself."""

    number: int
    host: str
    pid: int
    machine: str
    """Equal for workers that can share memory."""
    address: str
    spare_port: int
    gpus: Sequence[str]


class Seat:
    """Waits for all the workers, and gives this process a rank's variables until it is closed.

    `index` is the manager's number for this worker, from 0. `node` is the manager's name for its
    machine: workers with different ones do not count as local to each other. `gpus` are the
    entries of CUDA_VISIBLE_DEVICES that the manager gave it. It will see those of all the job's
    workers on its machine, in the order of their local ranks.
    """

    def __init__(
        self, ticket: Ticket, index: int, *, node: str = "", gpus: Sequence[str] = ()
    ) -> None:
        host = socket.gethostname()
        try:
            route = addresses.probe(ticket.hub)
            desk = Endpoint(route.hub_address, ticket.desk_port)
            self._line: Channel = addresses.reach_hub(ticket.hub._replace(hub=[desk]))
        except CommError as error:
            raise CommError(f"worker {index} on {host} cannot start: {error}") from None
        with ExitStack() as stack:
            stack.callback(self._line.close)
            host_id = " ".join(filter(None, [variables.text("COMMLIB_HOST_ID"), node]))
            machine = f"{route.identity} {host_id}"
            own = index, host, os.getpid(), machine, route.address, route.spare_port, list(gpus)
            self._line.send_fields(Kind.HELLO, **Arrival(*own)._asdict())
            given = self._await(ticket.start_timeout).fields
            given[variables.LAUNCHER] = str(desk._replace(port=ticket.hub.hub[0].port))
            given[SECRET] = ticket.hub.secret
            if host_id:
                given["COMMLIB_HOST_ID"] = host_id
            stack.enter_context(lent(given))
            self.rank, self.size = variables.rank_and_size()
            self._held = stack.pop_all()

    def run(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Call `fn` as this worker's only task, and tell the driver how that went.

        A failure raises CommError here, and RankError from the driver's `Venue.check`.
        """
        outcome = attempt(fn, *args, **kwargs)
        if isinstance(outcome, Setback):
            self._report(_trimmed(outcome))
            raise CommError(f"rank {self.rank} {outcome.fate}")
        self._report(None)
        result: _T = outcome.value
        return result

    def close(self) -> None:
        """Put the variables back. To the driver, a worker that leaves without `run` has died."""
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _report(self, setback: Setback | None) -> None:
        self._line.send(Kind.PART, pickle.dumps(setback))
        # Once that is answered, the driver has it before the manager can tell it anything.
        with suppress(CommError):
            self._await(_SECONDS_TO_DELIVER)

    def _await(self, seconds: float) -> Frame:
        deadline = Deadline(seconds)
        try:
            while (frame := self._line.receive()) is None:
                if deadline.expired:
                    raise CommError(f"the job's other workers did not start within {seconds:g} s")
                self._line.wait(deadline.poll_interval())
        except OSError:
            raise CommError("the driver has ended the job, or this worker came too late") from None
        return frame


def _trimmed(setback: Setback) -> Setback:
    assert setback.raised is not None
    text, pickled = setback.raised
    kept = text[-_LARGEST_REPORT:], pickled if len(pickled) <= _LARGEST_REPORT else b""
    return setback._replace(raised=Raised(*kept))
