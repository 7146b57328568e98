"""The engine's state from `init` to `shutdown`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from commlib.communicator import Communicator
from commlib.errors import CommError, PeerLostError
from commlib.training.connector import RankConnector
from commlib.training.negotiator import Negotiator
from commlib.training.options import EngineOptions
from commlib.training.process_set_table import ProcessSetTable
from commlib.training.process_sets import global_process_set
from commlib.training.servers.start import find_servers
from commlib.training.stalls import StallMonitor
from commlib.training.timeline import Timeline

_BEFORE_RUN = (
    "this rank has joined a job whose other ranks are inside elastic.run, so it cannot "
    "communicate before it is there too: move the call into that function, or leave it out, "
    "since elastic.run synchronizes the state"
)


class _RankInfo(NamedTuple):
    local_rank: int
    local_size: int
    options: EngineOptions
    is_running: bool
    is_newcomer: bool


class Session:
    def __init__(self, group: Any) -> None:
        """`group` is None for the whole job, some of its ranks, or an mpi4py communicator."""
        self.pid = os.getpid()
        self.options = EngineOptions.load()
        self.timeline = Timeline()
        self.sets = ProcessSetTable(self._negotiator_for)
        self.is_running = False  # inside elastic.run
        self._connector = RankConnector(group, self.options)
        self.driver = driver = self._connector.driver
        comm = self._connector.connect_ranks()
        # It never changes, since it chooses the GPU, which a running process cannot switch.
        self.local_rank = driver.slot if driver else comm.local_rank
        # Whether it joined a running elastic job, and has not received the state yet.
        self.is_newcomer = driver is not None and 0 < driver.survivors <= comm.rank
        self._adopt(comm)
        is_narrowed = isinstance(group, Sequence) and bool(group)
        try:
            if driver is None:
                self._world.servers = find_servers(comm, self.options.timeout, is_narrowed)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._monitor.stop()
        error = CommError("shutdown() was called before the operation finished")
        with ExitStack() as stack:  # which goes on if one of them raises
            stack.callback(self.timeline.close)
            for process_set in self.sets.values():
                stack.callback(process_set._attach, None, None)
            for _, negotiator in self.sets.negotiators():
                stack.callback(negotiator.close, error)

    # The rest is for elastic training.

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._world.servers:
            raise ValueError("a job with parameter servers cannot be elastic: leave out --servers")
        if self.sets.is_before_run:
            self._open(self._world.comm, is_before_run=False)
        before, self.is_running = self.is_running, True
        try:
            yield
        finally:
            self.is_running = before

    @contextmanager
    def blocking_submissions(self, reason: str) -> Iterator[None]:
        """Have each operation that is submitted in the block raise, if there is a reason."""
        negotiators = [negotiator for _, negotiator in self.sets.negotiators()]
        try:
            for negotiator in negotiators:
                negotiator.blocked_reason = reason
                negotiator.revoke_lease()
            yield
        finally:
            for negotiator in negotiators:
                negotiator.blocked_reason = ""

    def failures(self) -> list[BaseException]:
        """Return the errors with which negotiators have failed."""
        return [
            negotiator.failure for _, negotiator in self.sets.negotiators() if negotiator.failure
        ]

    def halt(self, error: CommError) -> None:
        """Fail every operation until `regroup`, and wake the ranks that wait for this one."""
        self._monitor.stop()
        self._world.halt(error)
        self.sets.close_subsets(error)

    def regroup(self, failure: CommError | None) -> None:
        """Connect to the current ranks. The caller must then rebuild the process sets."""
        old = self._world
        try:
            comm = self._connector.reconnect(old.comm, isinstance(failure, PeerLostError))
        finally:
            # This also waits until its thread no longer uses the program's tensors.
            with suppress(CommError):
                old.close(CommError("the ranks have changed"))
        self._adopt(comm)

    def _adopt(self, comm: Communicator) -> None:
        mine = self.local_rank, comm.local_size, self.options, self.is_running, self.is_newcomer
        try:
            everyone = comm.allgather_object(_RankInfo(*mine))
        except PeerLostError:
            if not (self.driver or self.is_running):
                raise
            return self._adopt(self._connector.reconnect(comm, after_failure=True))
        self.rank, self.size, self.local_size = comm.rank, comm.size, comm.local_size
        column = [rank for rank, each in enumerate(everyone) if each.local_rank == self.local_rank]
        self.cross_rank, self.cross_size = column.index(comm.rank), len(column)
        self.is_homogeneous = len({each.local_size for each in everyone}) == 1
        self.options = self.options.agreed_with(everyone[0].options)

        is_before_run = not self.is_running and any(each.is_running for each in everyone)
        if not self.is_running:
            # One that replaces a rank which died in `init` has missed nothing.
            self.is_newcomer = is_before_run or all(each.is_newcomer for each in everyone)
        self._open(comm, is_before_run)
        self._monitor = StallMonitor(comm.rank, self.options.stall_warning, self.sets.negotiators)

    def _open(self, comm: Communicator, is_before_run: bool) -> None:
        self._world = self._negotiator_for(comm)
        self._world.may_shrink = True
        if is_before_run:
            self._world.halt(CommError(_BEFORE_RUN))
        self.sets.is_before_run = is_before_run
        global_process_set.ranks = list(range(comm.size))
        global_process_set._attach(0, self._world)

    def _negotiator_for(self, comm: Communicator) -> Negotiator:
        return Negotiator(comm, self.options, self.timeline)
