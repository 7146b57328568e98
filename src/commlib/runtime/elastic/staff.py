"""Starting the workers of an elastic job, sending them away, and resting their hosts."""

import math
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Protocol

from commlib.rendezvous import elastic_protocol as protocol
from commlib.rendezvous import variables
from commlib.rendezvous.elastic_server import ElasticServer
from commlib.runtime.cooldown import HostCooldown
from commlib.runtime.elastic.limits import Limits
from commlib.runtime.elastic.roster import Entry, Stage, Worker, WorkerTable
from commlib.runtime.environment import places
from commlib.runtime.layout import Share


class Starter(Protocol):
    """Where workers come from. No method blocks: the driver hears what happens as events."""

    def start(self, worker: Worker, width: int) -> None:
        """The host's cores are to be divided among `width` slots."""

    def send(self, worker: Worker, number: int) -> None:
        """Send a signal, if there is a way to."""

    def flush(self) -> None:
        """Give the last signal a moment to leave this process."""

    def release(self, worker: Worker, grace: float) -> None:
        """End what is left of the worker within `grace` seconds, and then report Released."""


class WorkerPool:
    def __init__(
        self,
        roster: WorkerTable,
        limits: Limits,
        starter: Starter,
        hub: ElasticServer,
        env: Mapping[str, str],
        say: Callable[[str], None],
    ) -> None:
        self.rests = HostCooldown(*limits.cooldown)
        self._roster = roster
        self._limits = limits
        self._starter = starter
        self._hub = hub
        self._env = env
        self._say = say

    def hire(self, now: float, *, second_chances: bool) -> None:
        """Fill the free slots of the hosts that are not resting, up to the maximum."""
        roster = self._roster
        staying = [entry.worker for entry in roster.active() if roster.on_offer(entry)]
        free = (
            (host, slot)
            for host, slot in roster.free_slots()
            if not self.rests.resting(host, now)
            and (second_chances or not self.rests.has_failed(host))
        )
        room = self._limits.max_np and max(0, self._limits.max_np - len(staying))
        if not (chosen := list(islice(free, room))):
            return
        expected = _places([(worker.host, worker.slot) for worker in staying] + chosen)
        for host, slot in chosen:
            number = roster.next_id()
            env = {**self._env, **expected[host, slot], variables.WORKER: str(number)}
            worker = Worker(number, host, slot, env)
            roster.entries[number] = Entry(worker, now)
            self._starter.start(worker, int(min(roster.hosts[host], self._limits.maximum)))

    def dismiss(self, entry: Entry, reason: str, now: float, grace: float) -> None:
        """Let a worker go that has done nothing wrong."""
        entry.excused, entry.member = True, False
        if entry.stage is Stage.WAITING:
            self._hub.send(entry.worker.id, protocol.Leave(reason))
            self.show_out(entry, now, grace)
        else:
            self.release(entry, now, grace)

    def show_out(self, entry: Entry, now: float, grace: float) -> None:
        entry.enter(Stage.LEAVING, now)
        entry.kill_at = now + grace
        self._hub.report_exit(entry.worker.id)

    def release(self, entry: Entry, now: float, grace: float = 0.0) -> None:
        if entry.stage is not Stage.GONE:
            entry.enter(Stage.GONE, now)
            entry.kill_at = math.inf
            self._hub.report_exit(entry.worker.id)
            self._starter.release(entry.worker, grace)

    def rest(self, host: str, now: float, *, aloud: bool) -> None:
        if (seconds := self.rests.begin(host, now)) is not None and aloud:
            self._say(f"{host} gets no new worker for {seconds:g} s")


def _places(seats: list[tuple[str, int]]) -> dict[tuple[str, int], dict[str, str]]:
    """Return the variables of a fixed job of these workers, but with slots as the local ranks."""
    slots: dict[str, list[int]] = {}
    for host, slot in seats:
        slots.setdefault(host, []).append(slot)
    layout, first = [], 0
    for host, taken in slots.items():
        layout.append(Share(host, range(first, first := first + len(taken)), remote=False))
    own = places(layout)
    return {
        (share.host, slot): own[rank] | {"LOCAL_RANK": str(slot), "HOROVOD_LOCAL_RANK": str(slot)}
        for share in layout
        for rank, slot in zip(share.ranks, slots[share.host], strict=True)
    }
