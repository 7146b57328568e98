"""The processes of a job on this host."""

import os
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from commlib._util.deadline import join_all
from commlib.runtime import call, sessions
from commlib.runtime.environment import rank_environment
from commlib.runtime.events import Exit
from commlib.runtime.order import Order
from commlib.runtime.placement import place
from commlib.runtime.records import Records
from commlib.runtime.topology import read_topology
from commlib.runtime.watchdog import Watchdog
from commlib.status.record import FlightRecord


class LocalRanks:
    """`on_exit` is called on other threads."""

    def __init__(self, on_exit: Callable[[Exit], None]) -> None:
        self.pids: dict[int, int] = {}
        self.records: dict[int, FlightRecord] = {}
        """What the ranks did last, once `close` has returned."""
        self._records = Records()
        self._on_exit = on_exit
        self._processes: list[subprocess.Popen[bytes]] = []
        self._waiters: list[threading.Thread] = []
        self._watchdog = Watchdog()

    def start(
        self,
        order: Order,
        open_outputs: Callable[[int], tuple[int, int]],
        files: call.Call | None,
        stdin: int | None = None,
    ) -> None:
        """`open_outputs` gives a stdout and a stderr, which this closes. `stdin` is rank 0's."""
        first, width = order.among or (0, len(order.places))
        slots = place(read_topology(), width)[first : first + len(order.places)]
        for (rank, own), slot in zip(order.places.items(), slots, strict=True):
            env = rank_environment(order.env | own | self._records.variables(rank), slot.threads)
            inherited = () if files is None else files.descriptors(rank)
            if inherited:
                env[call.VARIABLE] = " ".join(map(str, inherited))
            stdout, stderr = open_outputs(rank)
            try:
                self._watchdog.expect(stdout)
                with _affinity(slot.cpus if order.bind else None):
                    # In a session of its own a rank gets Ctrl-C only from us, and so only once.
                    # Rank 0 can still read the terminal: job control restricts only a
                    # controlling terminal.
                    process = subprocess.Popen(
                        order.command,
                        env=env,
                        stdin=stdin if rank == 0 else subprocess.DEVNULL,
                        stdout=stdout,
                        stderr=stderr,
                        pass_fds=inherited,
                        start_new_session=True,
                    )
                self._adopt(rank, process)
            finally:
                os.close(stdout)
                os.close(stderr)

    def send(self, number: int) -> None:
        """Send a signal to the ranks and to what they started."""
        sessions.send(self._sessions, number)

    def rebind(self, first: int, width: int) -> None:
        """Move the ranks to their cores among `width` slots, which makes room for others."""
        slots = place(read_topology(), width)[first:]
        for pid, slot in zip(self.pids.values(), slots, strict=False):
            sessions.confine(pid, slot.cpus)

    def any_alive(self) -> bool:
        """Tell whether a rank, or something that one started, is still running."""
        return sessions.occupied(self._sessions)

    def close(self) -> None:
        """Kill whatever is left."""
        sessions.kill(self._sessions)
        self._watchdog.dismiss()
        # A process that is stuck in the kernel outlasts SIGKILL, and must not hang us too.
        join_all(self._waiters, 1)
        for process in self._processes:
            process.poll()
        self.records = self._records.collect()
        self._records.close()

    @property
    def _sessions(self) -> set[int]:
        return {process.pid for process in self._processes}

    def _adopt(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        self._processes.append(process)
        self._watchdog.guard(process.pid)
        self.pids[rank] = process.pid
        waiter = threading.Thread(target=self._wait, args=(rank, process.pid), daemon=True)
        waiter.start()
        self._waiters.append(waiter)

    def _wait(self, rank: int, pid: int) -> None:
        # Left unreaped until `close`, a rank keeps its pid, so no signal can hit a stranger.
        code = 255  # Stands if the caller reaps its children blindly, and took the real status.
        with suppress(ChildProcessError):
            if info := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT):
                code = info.si_status if info.si_code == os.CLD_EXITED else -info.si_status
        self._on_exit(Exit(rank, pid, code, time.monotonic()))


def why_not_started(error: OSError, program: str) -> tuple[str, int]:
    """Put an error of `start` into words, and return the status that a shell would give."""
    status = 127 if isinstance(error, FileNotFoundError) else 126
    if error.filename != program:
        return f"cannot start the job: {error.strerror}", status
    if program.endswith(".py") and os.path.isfile(program):
        return f"cannot run {program!r} by itself; try: python {program}", status
    missing = isinstance(error, FileNotFoundError) and not os.path.exists(program)
    return f"cannot run {program!r}: {'command not found' if missing else error.strerror}", status


@contextmanager
def _affinity(cpus: Collection[int] | None) -> Iterator[None]:
    # A child inherits its parent thread's mask, so it is bound before it starts any thread,
    # with no preexec_fn, which is unsafe in a program that has threads.
    before = os.sched_getaffinity(0)
    with suppress(OSError):  # Some sandboxes forbid it, and binding is only for speed.
        os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)
