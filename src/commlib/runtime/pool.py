"""Starts workers in free slots and stops them, through the provider."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

from commlib._util.log import logger
from commlib._util.text import name_ranks
from commlib.rendezvous import variables
from commlib.rendezvous.server import RendezvousServer
from commlib.runtime import addresses, environment, servers
from commlib.runtime.addresses import HostInfo
from commlib.runtime.cooldown import HostCooldown
from commlib.runtime.events import StartFailed, WorkerReleased
from commlib.runtime.limits import allow_files
from commlib.runtime.providers.base import JobContext, Provider, WorkerSpec
from commlib.runtime.workers import State, Worker, WorkerTable


class WorkerPool:
    """Every `now` is a reading of the driver's clock."""

    def __init__(
        self, context: JobContext, provider: Provider, table: WorkerTable, server: RendezvousServer
    ) -> None:
        self._context, self._job = context, context.job
        self._provider = provider
        self._table = table
        self._server = server
        self._scaling = self._job.bounds
        self._cooldown = HostCooldown(*self._scaling.cooldown)
        self._ids = itertools.count()
        self.has_started = False
        """Whether the first workers have been started."""
        self.hosts: dict[str, HostInfo | None] = {}
        """Those that have workers. None stands for one that is not ready yet."""

    def fill(self, now: float, *, retry_failed_hosts: bool) -> None:
        """Add a worker for each free slot of a host that is not on cooldown, up to the maximum."""
        table, maximum = self._table, self._scaling.max_np
        free = (
            (host, slot)
            for host, slot in table.free_slots()
            if not self.is_cooling_down(host, now)
            and (retry_failed_hosts or not self._cooldown.has_failed(host))
        )
        room = maximum and max(0, maximum - sum(map(table.has_slot, table.active())))
        chosen = list(itertools.islice(free, room))
        for host, slot in chosen:
            slots = max(slot + 1, min(table.slots[host], maximum or table.slots[host]))
            job = self._job
            self._add(WorkerSpec(next(self._ids), host, slot, slots, job.command, job.bind), now)
        if chosen:
            hosts = list(dict.fromkeys(host for host, _ in chosen))
            for host, count in servers.place(hosts, self._job.servers).items():
                for slot in range(count):
                    # Not bound, since the workers may have all the cores.
                    spec = WorkerSpec(next(self._ids), host, slot, count, servers.COMMAND, False)
                    self._add(spec, now, is_server=True)

    def start_pending(self, now: float) -> None:
        """Start the workers whose hosts are ready.

        The first workers wait for all of their hosts, and until they are at least the minimum.
        So no rank of a fixed job starts if a host is bad, and an elastic job's RANK and WORLD_SIZE
        are true.
        """
        pending = self._table.in_state(State.PENDING)
        ready = [worker for worker in pending if self.hosts.get(worker.host)]
        if len(ready) < (1 if self.has_started else max(len(pending), self._scaling.minimum)):
            return
        self.has_started = True
        self._log_hosts(ready)
        for worker, env in zip(ready, self._variables(ready), strict=True):
            worker.spec = dataclasses.replace(worker.spec, env=env)
            worker.enter(State.STARTED, now)
            try:
                self._provider.start(worker.spec)
            except Exception as error:
                self._context.report(StartFailed(worker.id, repr(error)))

    def overdue(self, now: float) -> Iterator[tuple[Worker, str]]:
        """Yield each worker whose host has missed the start timeout, with a message."""
        timeout = self._job.start_timeout
        for worker in self._table.in_state(State.PENDING):
            if not self.hosts.get(worker.host) and now - worker.since >= timeout:
                late = f"{worker.host} was not ready within the start timeout of {timeout:g} s"
                yield worker, f"{late}: {self._provider.progress(worker.host)}"

    def signal(self, workers: Iterable[Worker], number: int) -> None:
        self._provider.signal(_started(workers), number)

    def stop(self, workers: Sequence[Worker], number: int | None, grace: float, now: float) -> None:
        """Send the signal, and kill what is left after `grace`. `WorkerReleased` follows."""
        if specs := _started(workers):
            self._provider.stop(specs, number, grace)
        for worker in workers:
            if worker.state is State.PENDING:
                self._context.report(WorkerReleased(worker.id))
            worker.enter(State.STOPPING, now)
            self.exclude(worker)

    def exclude(self, worker: Worker) -> None:
        """Let no rendezvous wait for this worker."""
        self._server.report_exit(worker.id)

    def remove(self, worker: Worker) -> None:
        """Free a released worker's slot, and its host if it was the last one there."""
        del self._table.workers[worker.id]
        self._context.output.close(worker.id)
        if not any(other.host == worker.host for other in self._table):
            del self.hosts[worker.host]
            self._provider.disconnect(worker.host)

    def cool_down(self, host: str, now: float) -> None:
        """Keep new workers off a host on which one has failed."""
        seconds = self._cooldown.begin(host, now)
        if seconds is not None and self._table.active():
            self._context.output.warn(f"{host} gets no new worker for {seconds:g} s")

    def is_cooling_down(self, host: str, now: float) -> bool:
        return self._cooldown.is_active(host, now)

    def _add(self, spec: WorkerSpec, now: float, *, is_server: bool = False) -> None:
        is_elastic = self._job.scaling is not None
        machine, local_rank = self._provider.locate(spec.host, spec.slot)
        rank = None if is_elastic else spec.id
        worker = Worker(spec, machine, local_rank, now, is_elastic, rank, is_server)
        self._table.workers[spec.id] = worker
        allow_files(len(self._table.workers))
        try:
            self._context.output.open(spec.id)
        except OSError as error:
            message = f"cannot write output to {error.filename}: {error.strerror}"
            self._context.report(StartFailed(spec.id, message))
        if spec.host not in self.hosts:
            self.hosts[spec.host] = None
            self._provider.connect(spec.host)

    def _variables(self, starting: list[Worker]) -> Iterator[dict[str, str]]:
        """Yield the variables of each worker, as if the job would keep its present workers."""
        table, token = self._table, self._context.token
        staying = [w for w in table.active() if table.has_slot(w) or w in starting]
        ranks = environment.rank_variables({w.id: (w.machine, w.local_rank) for w in staying})
        known = [info for worker in (*staying, *starting) if (info := self.hosts[worker.host])]
        shared = environment.master_variables(known) | dict(self._job.env)
        shared |= servers.variables(sum(worker.is_server for worker in table))
        shared[environment.SECRET] = os.fsdecode(token.secret)
        for worker in starting:
            info = self.hosts[worker.host]
            assert info is not None
            own = servers.own_variables(worker.id) if worker.is_server else ranks[worker.id]
            own[variables.LAUNCHER] = str(token.endpoints[0]._replace(host=info.driver_address))
            if worker.is_elastic:
                own[variables.WORKER] = str(worker.id)
            yield shared | own

    def _log_hosts(self, starting: list[Worker]) -> None:
        """Say where workers start, and warn of a host that has two names."""
        names: dict[str, Worker] = {}
        for host in dict.fromkeys(worker.host for worker in starting):
            there = [worker for worker in starting if worker.host == host]
            info, first = self.hosts[host], there[0]
            assert info is not None
            if info.identity != addresses.own_identity():
                ranks = name_ranks(worker.id for worker in there)
                logger.info("starting %s on %s (%s)", ranks, host, info.address)
            if first.is_server or self._job.hosts is None:
                continue
            if (twin := names.setdefault(info.identity, first)).machine != first.machine:
                twins = f"{twin.machine} and {first.machine}"
                logger.warning("%s are one host, so its ranks share cores and local ranks", twins)


def _started(workers: Iterable[Worker]) -> list[WorkerSpec]:
    return [worker.spec for worker in workers if worker.was_started]
