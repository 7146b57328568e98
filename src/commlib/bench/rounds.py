"""Runs the candidates in turn, in short rounds, so that all see the same changes of load."""

from collections.abc import Callable, Iterator
from typing import Any

from commlib.bench.harness import Harness, Instance
from commlib.bench.results import Results
from commlib.bench.sizes import format_size
from commlib.bench.worker.benchmarks import HELLO, Benchmark
from commlib.bench.worker.protocol import UnsupportedError
from commlib.bench.workers import WorkersError

Progress = Callable[[str, float], None]


def run_rounds(
    harness: Harness, benchmark: Benchmark, progress: Progress = lambda label, fraction: None
) -> Results:
    """Time every setting of every candidate. `progress` is called only between turns."""
    candidates = [c for c in harness.candidates if c.settings_for(benchmark.name)]
    results = Results(harness.plan, candidates, benchmark, harness.ucx_usage)
    results.notes += harness.missing
    if benchmark.pairs and harness.plan.ranks < 2:
        results.notes.append(f"{benchmark.name} needs at least two ranks.")
        return results
    schedule = _Schedule(list(harness.instances(benchmark.name)), results)
    for number, size in enumerate(results.sizes):
        label = f"{benchmark.name}, {format_size(size)}" if size else benchmark.name
        for fraction in schedule.time_start() if benchmark is HELLO else schedule.time(size):
            progress(label, (number + fraction) / len(results.sizes))
    return results


class _Schedule:
    """One benchmark. An instance that fails or times out is not waited for again."""

    def __init__(self, instances: list[Instance], results: Results) -> None:
        self._instances, self._results = instances, results

    def time_start(self) -> Iterator[float]:
        yield 0
        for instance, wrong in self._each("prepare", 0, benchmark="allreduce", size=8):
            # The last rank to start waits for nobody.
            seconds = min(rank["seconds"] for rank in instance.ranks)
            series = self._results.open(instance.candidate, instance.setting.name, 0)
            series.add(seconds, [seconds])
            series.wrong, series.is_complete = sum(wrong), True
            self._results.ranks = self._results.ranks or instance.ranks

    def time(self, size: int) -> Iterator[float]:
        """Yield the fraction that is done, before each round."""
        results, plan, benchmark = self._results, self._results.plan, self._results.benchmark
        series = {
            instance: results.open(instance.candidate, instance.setting.name, size)
            for instance in self._instances
        }
        yield 0
        for instance, wrong in self._each("prepare", size, benchmark=benchmark.name, size=size):
            series[instance].wrong += sum(wrong)
        pace = {"seconds": plan.seconds, "warmup": plan.warmup, "iterations": plan.iterations}
        for number in range(plan.rounds):
            yield number / plan.rounds
            for instance, answers in self._each("measure", size, **pace):
                series[instance].add(*slowest(answers, benchmark, size))
        for instance, wrong in self._each("finish", size):
            series[instance].wrong += sum(wrong)
            series[instance].is_complete = True
        for instance in series:
            if count := series[instance].wrong:
                where = format_size(size)
                results.notes.append(f"{instance.label} got {count} elements wrong at {where}.")

    def _each(
        self, method: str, at: int, /, **arguments: Any
    ) -> Iterator[tuple[Instance, list[Any]]]:
        for instance in self._instances.copy():
            try:
                yield instance, instance.ask(method, **arguments)
                continue
            except UnsupportedError as error:
                note = f"{instance.candidate.name} {error}."
            except WorkersError as error:
                where = f" from {format_size(at)} up" if at else ""
                note = f"{instance.label} failed{where}: {error}"
            self._instances.remove(instance)
            if note not in self._results.notes:
                self._results.notes.append(note)


def slowest(
    answers: list[dict[str, Any]], benchmark: Benchmark, size: int
) -> tuple[float, list[float]]:
    """Return a turn's seconds for one call or message, and those of its single passes."""
    share = benchmark.legs * benchmark.window(size or 1)
    singles = zip(*(answer["singles"] for answer in answers), strict=True)
    seconds = max(answer["seconds"] for answer in answers)
    return seconds / share, [max(ranks) / share for ranks in singles]
