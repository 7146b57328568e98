"""A whole comparison: finds the candidates, and runs them with a progress bar."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.progress import Progress

from commlib.bench import in_job
from commlib.bench.candidates import commlib_candidates
from commlib.bench.harness import Harness
from commlib.bench.peers import peer
from commlib.bench.plan import Plan
from commlib.bench.processes import UnavailableError
from commlib.bench.results import Results
from commlib.bench.rounds import run_rounds
from commlib.bench.worker.benchmarks import Benchmark
from commlib.bench.worker.devices import count_devices
from commlib.rendezvous import is_one_of_several

_TENTHS = 10


@contextlib.contextmanager
def open_harness(plan: Plan, peers: Mapping[str, str], outputs: Sequence[str]) -> Iterator[Harness]:
    """Yield commlib and `peers`, which maps the keys that `peer` takes to their environments.

    `outputs` are checked now, so that minutes of measuring are not lost to a wrong path.
    """
    if plan.device != "cpu" and not plan.hosts:
        try:
            count_devices(plan.device)
        except LookupError as error:
            raise UnavailableError(str(error)) from None
    if is_one_of_several():
        with in_job.open_harness(plan, peers) as harness:
            check_writable(outputs if harness.reports else [])
            yield harness
        return
    check_writable(outputs)
    candidates, missing = commlib_candidates(plan), []
    for key, location in peers.items():
        try:
            candidates.append(peer(key).find(plan, location))
        except UnavailableError as error:
            missing.append(f"{peer(key).name} is missing: {error}")
    with Harness(plan, candidates, missing) as harness:
        yield harness


def check_writable(paths: Sequence[str]) -> None:
    """Raise now, so that minutes of measuring are not lost to a wrong path."""
    for path in paths:
        if path != "-":
            is_new = not os.path.lexists(path)
            try:
                open(path, "a").close()
            except OSError as error:
                raise ValueError(f"cannot write {path}: {error.strerror}") from None
            if is_new:
                os.remove(path)


def compare(harness: Harness, benchmarks: Sequence[Benchmark]) -> list[Results]:
    for line in harness.missing if harness.reports else []:
        print(line, file=sys.stderr)
    suite: list[Results] = []
    with progress_of(harness) as progress:

        def within(label: str, fraction: float) -> None:
            progress(label, (len(suite) + fraction) / len(benchmarks))

        for benchmark in benchmarks:
            suite.append(run_rounds(harness, benchmark, within))
    return suite


@contextlib.contextmanager
def progress_of(harness: Harness) -> Iterator[Callable[[str, float], None]]:
    """Yield a `progress_bar`. In a log, or behind a launcher, it is a line for each tenth."""
    if harness.reports and sys.stderr.isatty():
        with progress_bar() as bar:
            yield bar
        return
    shown = 0

    def log(label: str, done: float) -> None:
        nonlocal shown
        if harness.reports and int(done * _TENTHS) > shown:
            shown = int(done * _TENTHS)
            print(f"{done:4.0%} {label}", file=sys.stderr, flush=True)

    yield log


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yield a function that shows a label and the fraction that is done."""
    console = Console(stderr=True)
    # Drawn only between turns: a thread that redraws it would take time from the ranks.
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda label, done: bar.update(task, description=label, completed=done, refresh=True)
