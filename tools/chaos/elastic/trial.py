"""Runs one plan of an elastic job, under the launcher's own driver."""

import faulthandler
import json
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from commlib.runtime import addresses, calls
from commlib.runtime.driver import run_job
from commlib.runtime.events import HOST_FAILURE, HostReady, WorkerExited, WorkerReleased
from commlib.runtime.function import results
from commlib.runtime.job import Job
from commlib.runtime.providers.base import Provider, WorkerSpec
from commlib.runtime.scaling import Scaling
from commlib.runtime.worker import run_in_process
from tools.chaos.elastic import rank
from tools.chaos.elastic.checks import problems_in
from tools.chaos.elastic.plan import Plan
from tools.chaos.plan import HEARTBEAT_TIMEOUT
from tools.chaos.trial import HANG_SECONDS

# Forks of one warm process are many times quicker than to start Python for each worker.
_PROCESSES = multiprocessing.get_context("forkserver")
_PRELOAD = ["cloudpickle", rank.__name__, __name__]
_PRELOAD_FOR_DDP = ["torch._dynamo", "commlib.torch", "tools.chaos.ddp.training"]


def run(plan: Plan) -> list[str]:
    """Return what went wrong, followed by the evidence. A good run gives nothing."""
    _PROCESSES.set_forkserver_preload(_PRELOAD + _PRELOAD_FOR_DDP * bool(plan.model))
    with tempfile.TemporaryDirectory(prefix="commlib-chaos-") as name:
        folder = Path(name)
        (folder / rank.HOSTS).mkdir()
        for host, slots in enumerate(plan.slots):
            (folder / rank.HOSTS / f"host{host}").write_text(str(slots))
        scaling = Scaling(n=sum(plan.slots), min_np=plan.min_np, max_np=32, cooldown=(0.1, 0.5))
        call = calls.dump_call(rank.work, (plan, folder))
        job = Job(n=scaling.n, call=call, env=plan.variables, scaling=scaling)
        try:
            with _errors_to(folder / "driver.log"), _deadline():
                values = results(run_job(job, _Forks(plan, folder)))
            events = [each for file in folder.glob("*.events") for each in _events(file)]
            problems = problems_in(plan, values, events)
        except Exception as error:
            problems = [f"{type(error).__name__}: {error}"]
        return problems and problems + [
            f"{log.stem}: {line}"
            for log in sorted(folder.glob("*.log"))
            for line in log.read_text(errors="replace").splitlines()[-30:]
        ]


class _Forks(Provider):
    loopback = True

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        self._stopped: dict[int, threading.Event] = {}
        self._threads: dict[int, threading.Thread] = {}

    def discover(self) -> dict[str, int]:
        slots = {file.name: int(file.read_text()) for file in (self._folder / rank.HOSTS).iterdir()}
        return {host: count for host, count in slots.items() if count}

    def connect(self, host: str) -> None:
        self.context.report(HostReady(host, addresses.probe(self.context.token)))

    def start(self, worker: WorkerSpec) -> None:
        self._stopped[worker.id] = threading.Event()
        self._threads[worker.id] = threading.Thread(target=self._supervise, args=[worker])
        self._threads[worker.id].start()

    def stop(self, workers: Sequence[WorkerSpec], number: int | None, grace: float) -> None:
        for worker in workers:
            self._kill(worker.id)
            self.context.report(WorkerReleased(worker.id))

    def close(self) -> None:
        for worker in self._threads:
            self._kill(worker)

    def _kill(self, worker: int) -> None:
        self._stopped[worker].set()
        self._threads[worker].join(HANG_SECONDS)

    def _supervise(self, worker: WorkerSpec) -> None:
        ours, theirs = _PROCESSES.Pipe(duplex=False)
        arguments = worker, self.context.job.call, theirs, self._folder
        process = _PROCESSES.Process(target=_serve, args=arguments)
        process.start()
        theirs.close()
        try:
            while not self._stopped[worker.id].is_set():
                if ours.poll(0.1):
                    return self.context.report(ours.recv())
                if self._plan.wakes and process.pid and self._has_slept(process.pid):
                    with suppress(ProcessLookupError):
                        os.kill(process.pid, signal.SIGCONT)
        except (EOFError, OSError):
            self.context.report(WorkerExited(worker.id, 0, HOST_FAILURE, lost="it was killed"))
        finally:
            process.kill()
            process.join(HANG_SECONDS)

    def _has_slept(self, pid: int) -> bool:
        moments = [e[1] for e in _events(self._folder / f"{pid}.events") if e[0] == "frozen"]
        return any(time.monotonic() - moment > HEARTBEAT_TIMEOUT + 1 for moment in moments)


def _serve(worker: WorkerSpec, call: bytes, pipe: Connection, folder: Path) -> None:
    os.dup2(os.open(folder / f"worker{worker.id}.log", os.O_WRONLY | os.O_CREAT), 2)
    os.environ["COMMLIB_HOST_ID"] = worker.host
    # Shows where a job hangs, shortly before it is given up.
    faulthandler.dump_traceback_later(HANG_SECONDS - 5)
    pipe.send(run_in_process(worker, call))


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
