"""The ranks of a job on all of its hosts, handled as one."""

import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from commlib._util.deadline import Deadline
from commlib.errors import CommError
from commlib.runtime import addresses, environment, sessions, ssh
from commlib.runtime.call import Call
from commlib.runtime.events import Event
from commlib.runtime.layout import Share
from commlib.runtime.order import Order
from commlib.runtime.ranks import LocalRanks
from commlib.runtime.relay import OutputRelay
from commlib.runtime.remote import RemoteHost
from commlib.runtime.watchdog import Watchdog
from commlib.status.record import FlightRecord

_SECONDS_TO_FLUSH = 1.0


class Crew:
    def __init__(
        self,
        layout: Sequence[Share],
        report: Callable[[Event], None],
        relay: OutputRelay,
        call: Call | None,
    ) -> None:
        self.layout = layout
        self.remote: dict[Share, RemoteHost] = {}
        self._report = report
        self._relay = relay
        self._call = call
        self._local = LocalRanks(report)
        self._connections = ExitStack()

    def connect(self, how: ssh.Ssh, request: addresses.JoinToken, deadline: float) -> None:
        """Start an agent on each other host, and wait for none. Each will report."""
        if not (shares := [share for share in self.layout if share.remote]):
            return
        script = agent_script(how)
        watchdog = Watchdog()
        self._connections.callback(watchdog.dismiss)
        for share in shares:
            host = RemoteHost(share, self._report, self._relay, self._call_of(share), deadline)
            host.connect(how.argv(share.host), script, request, watchdog)
            self.remote[share] = host
            self._connections.callback(host.close)

    def unready(self) -> list[RemoteHost]:
        return [host for host in self.remote.values() if host.route is None]

    def start(self, orders: Mapping[Share, Order]) -> None:
        """An OSError means that this host could not start its ranks, and then no other does."""
        for share in self.layout:
            if not share.remote:
                self._local.start(orders[share], self._relay.open_pipes, self._call_of(share))
        for share, host in self.remote.items():
            host.start(orders[share])

    def _call_of(self, share: Share) -> Call | None:
        return None if share.serves else self._call

    def share_of(self, rank: int) -> Share:
        return next(share for share in self.layout if rank in share.ranks)

    def our_time(self, rank: int, theirs: float) -> float:
        """Convert a reading of the monotonic clock of `rank`'s host."""
        host = self.remote.get(self.share_of(rank))
        return theirs if host is None else host.our_time(theirs)

    def send(self, number: int) -> None:
        """Send a signal to the ranks and to what they started."""
        for host in self.remote.values():
            host.send(number)
        self._local.send(number)

    def flush(self) -> None:
        """Give the last signal a moment to leave this process."""
        await_flush(lambda: any(host.has_unsent() for host in self.remote.values()))

    def any_alive(self) -> bool:
        """Tell whether a rank, or something that one started, is still running."""
        return any(host.any_alive() for host in self.remote.values()) or self._local.any_alive()

    def records(self) -> dict[int, FlightRecord]:
        """After `close`: return the flight records from every host that was not lost."""
        found = dict(self._local.records)
        for host in self.remote.values():
            found |= host.records
        return found

    def close(self) -> None:
        """Kill whatever is left."""
        with self._connections:
            for host in self.remote.values():
                host.finish()
            self._local.close()
            for host in self.remote.values():
                host.join()
            if self.remote:
                sessions.kill({each for host in self.remote.values() for each in host.sessions})


def agent_script(how: ssh.Ssh) -> bytes:
    """Return what starts an agent. A CommError means that there is no ssh to carry it."""
    program = how.argv("")[0]
    if shutil.which(program) is None:
        raise CommError(f"ranks on other hosts need {program!r}, which is not installed here")
    return ssh.script(_folder(), environment.interpreter_variables())


def await_flush(has_unsent: Callable[[], bool]) -> None:
    deadline = Deadline(_SECONDS_TO_FLUSH)
    while has_unsent() and not deadline.expired:
        time.sleep(0.005)


def _folder() -> str:
    # As the user knows it: a link such as /home/me/work may lead elsewhere on each host.
    typed = os.environ.get("PWD", "")
    if os.path.isabs(typed) and os.path.exists(typed) and os.path.samefile(typed, "."):
        return typed
    return os.getcwd()
