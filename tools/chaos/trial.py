"""Runs one plan."""

import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from tools.chaos import job
from tools.chaos.checks import LAUNCHER, Ending, Observed, problems_in
from tools.chaos.plan import Plan
from tools.chaos.rank import EVENT_SOCKET, INJECTED
from tools.cluster import Cluster

HANG_SECONDS = 90.0
_POLL_INTERVAL = 0.02


def run(plan: Plan) -> list[str]:
    """Return what went wrong, followed by the evidence. A good run gives nothing."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="commlib-chaos-")))
        cluster = stack.enter_context(Cluster(max(plan.hosts) + 1))
        event_socket = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        event_socket.bind(str(folder / EVENT_SOCKET))
        event_socket.settimeout(_POLL_INTERVAL)
        trial = _Trial(plan, cluster, folder, event_socket)
        stack.callback(trial.kill_all)
        if plan.launched:
            trial.watch({LAUNCHER: job.start_launcher(plan, cluster, folder, stack)})
        else:
            trial.watch(job.start_by_hand(plan, cluster, folder))
        problems = problems_in(plan, trial.observed)
        return problems and problems + trial.evidence()


class _Trial:
    def __init__(
        self, plan: Plan, cluster: Cluster, folder: Path, event_socket: socket.socket
    ) -> None:
        self.observed = Observed()
        self._plan, self._cluster, self._folder, self._event_socket = (
            plan,
            cluster,
            folder,
            event_socket,
        )
        self._host = cluster.hosts[plan.hosts[plan.victim]]
        self._victim: int | None = None
        self._recover_at = math.inf
        self._longest_delay = 0.0

    def watch(self, polls: dict[int, job.Poll]) -> None:
        plan, observed = self._plan, self.observed
        frozen = {plan.victim} if plan.fault == "freeze" else set()

        def have_ended(keys: set[int]) -> bool:
            observed.statuses = {key: poll() for key, poll in polls.items()}
            return all(observed.statuses[key] is not None for key in keys)

        if not self._until(lambda: have_ended(set(polls) - frozen)):
            return
        # A launcher must clear away even a frozen rank. By hand, it must end when it wakes.
        if frozen and not plan.launched:
            self._recover()
        if self._until(lambda: have_ended(set(polls))):
            self._until(lambda: not self._leftovers())
            observed.leftovers = list(self._leftovers().values())
        while self._listen():
            pass
        if plan.launched:
            observed.launcher_log = (self._folder / "launcher.log").read_text(errors="replace")

    def evidence(self) -> list[str]:
        lines = [f"rank {rank}: {end}" for rank, end in sorted(self.observed.endings.items())]
        # A rank that gets no CPU time for the heartbeat timeout is rightly lost.
        lines.append(
            f"the machine kept this observer waiting for up to {self._longest_delay:.1f} s"
        )
        for host in self._cluster.hosts if self._leftovers() else []:
            command = host.command(sys.executable, "-m", "commlib", "status")
            asked = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS)
            lines += [f"{host.name}: {line}" for line in asked.stdout.splitlines()]
        for log in sorted(self._folder.glob("*.log")):
            if log.stem not in {f"rank{rank}" for rank in self.observed.endings}:
                last = log.read_text(errors="replace").splitlines()[-12:]
                lines += [f"{log.stem}: {line}" for line in last]
        return lines

    def kill_all(self) -> None:
        """Nothing but this run's processes can be on its hosts."""
        for pid in self._leftovers():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _until(self, condition: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            if (start := time.monotonic()) > deadline:
                return False
            self._listen()
            self._longest_delay = max(self._longest_delay, time.monotonic() - start)
            if time.monotonic() > self._recover_at:
                self._recover()
        return True

    def _listen(self) -> bool:
        try:
            message = json.loads(self._event_socket.recv(1 << 16))
        except TimeoutError:
            return False
        event, rank = message.pop("event"), message.pop("rank")
        if event == "trigger":
            self._inject(message["pid"])
            return True
        if not self.observed.endings and self._plan.recovery is not None:
            self._recover_at = time.monotonic() + self._plan.recovery
        self.observed.endings[rank] = Ending(**message)
        return True

    def _inject(self, pid: int) -> None:
        self._victim = pid
        time.sleep(self._plan.delay or 0)
        if self._plan.fault == "cut":
            self._host.cut()
        else:
            self._signal(signal.SIGKILL if self._plan.fault == "kill" else signal.SIGSTOP)
        (self._folder / INJECTED).touch()
        self.observed.injected = True

    def _recover(self) -> None:
        self._recover_at = math.inf
        if self._plan.fault == "cut":
            self._host.reconnect()
        else:
            self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        # Its launcher may have reaped it, and then the id is no longer ours to use.
        with suppress(FileNotFoundError, ProcessLookupError):
            networks = {
                os.readlink(f"/proc/{pid}/ns/net") for pid in (self._victim, self._host.pid)
            }
            if self._victim and len(networks) == 1:
                os.kill(self._victim, number)

    def _leftovers(self) -> dict[int, str]:
        """An sshd that missed the end of a connection stays for hours, and is not commlib's."""
        found = {}
        for pid in (pid for host in self._cluster.hosts for pid in host.processes()):
            with suppress(OSError):
                if not Path(f"/proc/{pid}/comm").read_text().startswith("sshd"):
                    text = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
                    found[pid] = text.replace("\0", " ")[:200]
        return found
