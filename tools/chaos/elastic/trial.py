"""Carrying out one plan, under the elastic launcher's own driver."""

import faulthandler
import json
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from commlib.runtime.elastic import Limits, Worker, run_on, work
from tools.chaos.elastic import rank
from tools.chaos.elastic.plan import Plan
from tools.chaos.elastic.verdict import faults_in
from tools.chaos.plan import HEARTBEAT_TIMEOUT
from tools.chaos.trial import HANG_SECONDS

# Forks of one warm process are many times quicker than to start Python for each worker.
_PROCESSES = multiprocessing.get_context("forkserver")
_PRELOAD = ["cloudpickle", "commlib.runtime.elastic.pool", rank.__name__, __name__]


def run(plan: Plan) -> list[str]:
    """Return what went wrong, followed by the evidence. A good run gives nothing."""
    _PROCESSES.set_forkserver_preload(_PRELOAD)
    with tempfile.TemporaryDirectory(prefix="commlib-chaos-") as name:
        folder = Path(name)
        (folder / rank.HOSTS).mkdir()
        for host, slots in enumerate(plan.slots):
            (folder / rank.HOSTS / f"host{host}").write_text(str(slots))
        limits = Limits(n=sum(plan.slots), min_np=plan.min_np, max_np=32, cooldown=(0.1, 0.5))
        try:
            with _errors_to(folder / "driver.log"), _deadline():
                pool = _Pool(plan, folder)
                results = run_on(pool, rank.work, limits, (plan, folder), env=plan.variables)
            events = [each for file in folder.glob("*.events") for each in _events(file)]
            faults = faults_in(plan, results, events)
        except Exception as error:
            faults = [f"{type(error).__name__}: {error}"]
        return faults and faults + [
            f"{log.stem}: {line}"
            for log in sorted(folder.glob("*.log"))
            for line in log.read_text(errors="replace").splitlines()[-30:]
        ]


class _Pool:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        self._stopped: dict[int, threading.Event] = {}
        self._keepers: dict[int, threading.Thread] = {}

    def discover(self) -> dict[str, int]:
        slots = {file.name: int(file.read_text()) for file in (self._folder / rank.HOSTS).iterdir()}
        return {host: count for host, count in slots.items() if count}

    def start(self, worker: Worker, call: bytes, done: Callable[[Any], None]) -> None:
        self._stopped[worker.id] = threading.Event()
        self._keepers[worker.id] = threading.Thread(target=self._keep, args=(worker, call, done))
        self._keepers[worker.id].start()

    def stop(self, worker: Worker) -> None:
        self._stopped[worker.id].set()
        self._keepers[worker.id].join(HANG_SECONDS)

    def _keep(self, worker: Worker, call: bytes, done: Callable[[Any], None]) -> None:
        ours, theirs = _PROCESSES.Pipe(duplex=False)
        process = _PROCESSES.Process(target=_serve, args=(worker, call, theirs, self._folder))
        process.start()
        theirs.close()
        try:
            while not self._stopped[worker.id].is_set():
                if ours.poll(0.1):
                    return done(ours.recv_bytes())
                if self._plan.wakes and process.pid and self._has_slept(process.pid):
                    with suppress(ProcessLookupError):
                        os.kill(process.pid, signal.SIGCONT)
        except (EOFError, OSError):
            done(RuntimeError("the process was killed"))
        finally:
            process.kill()
            process.join(HANG_SECONDS)

    def _has_slept(self, pid: int) -> bool:
        moments = [e[1] for e in _events(self._folder / f"{pid}.events") if e[0] == "frozen"]
        return any(time.monotonic() - moment > HEARTBEAT_TIMEOUT + 1 for moment in moments)


def _serve(worker: Worker, call: bytes, pipe: Connection, folder: Path) -> None:
    os.dup2(os.open(folder / f"worker{worker.id}.log", os.O_WRONLY | os.O_CREAT), 2)
    os.environ["COMMLIB_HOST_ID"] = worker.host
    # Shows where a job hangs, shortly before it is given up.
    faulthandler.dump_traceback_later(HANG_SECONDS - 5)
    pipe.send_bytes(work(worker, call))


def _events(file: Path) -> list[list[Any]]:
    """Its last line may be unfinished."""
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return list(map(json.loads, lines))


@contextmanager
def _errors_to(path: Path) -> Iterator[None]:
    before = os.dup(2)
    with path.open("wb") as log:
        os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(before, 2)
        os.close(before)


@contextmanager
def _deadline() -> Iterator[None]:
    def expire(*_: object) -> None:
        raise RuntimeError("the job hangs")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, HANG_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
