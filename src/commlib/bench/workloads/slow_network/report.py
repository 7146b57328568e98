"""The tables and the JSON of the comparison between hosts."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from commlib.bench.report import Report, Table, describe_host
from commlib.bench.workloads.slow_network import plot
from commlib.bench.workloads.slow_network.results import MethodSeries, SlowNetworkResults


def build_report(results: SlowNetworkResults, plan: dict[str, Any]) -> Report:
    document = {
        "benchmark": "train between hosts",
        "plan": plan,
        "host": describe_host(),
        "versions": results.versions,
        "model": {"bytes": results.gradient_bytes},
        "passed": results.passed,
        "series": [_describe(results, series) for series in results.series],
    }
    return Report(
        passed=results.passed,
        text=[*_text(results), *results.notes],
        notes=results.notes,
        document=document,
        draw=functools.partial(plot.draw, results),
    )


def _text(results: SlowNetworkResults) -> Iterator[str | Table]:
    plan = results.plan
    alone = statistics.median(seconds for each in results.series for seconds in each.baseline)
    yield f"training on {','.join(host.name for host in plan.hosts)}, ranks: {plan.ranks}"
    yield (
        f"an encoder of {results.gradient_bytes / 1e6:.1f} MB, whose step takes {1e3 * alone:,.0f} "
        f"ms with no communication; median of rounds: {plan.rounds}"
    )
    yield _table(results, _encoder_cells, "added to a step, ms", "times shorter")
    yield f"the digits; median time and mean final accuracy of seeds: {results.seeds}"
    yield _table(results, _digits_cells, f"to {results.accuracy:.0%}, s", "accuracy")
    yield results.versions


def _table(
    results: SlowNetworkResults, cells: Callable[[SlowNetworkResults, str], list[str]], *titles: str
) -> Table:
    table = Table("", *titles, "best setting", left=[0, len(titles) + 1])
    for candidate in results.candidates:
        table.add_row(candidate.name, *cells(results, candidate.name))
    return table


def _encoder_cells(results: SlowNetworkResults, name: str) -> list[str]:
    if results.wrong(name) or not (series := results.best(name)):
        return ["WRONG"]
    gain = results.gain(series)
    return [f"{1e3 * series.cost:,.0f}", f"{gain:.1f}" if gain else "-", series.setting]


def _digits_cells(results: SlowNetworkResults, name: str) -> list[str]:
    if not (series := results.fastest_to_learn(name)):
        return ["WRONG"]
    seconds = results.seconds_to_accuracy(series)
    return [
        f"{seconds:.2f}" if seconds < math.inf else "never",
        f"{series.accuracy:.1%}",
        ", ".join(filter(None, [series.method.optimizer, series.setting])),
    ]


def _describe(results: SlowNetworkResults, series: MethodSeries) -> dict[str, Any]:
    seconds = results.seconds_to_accuracy(series) if series.curves else math.inf
    rounds = zip(series.rounds, series.baseline, strict=True)
    return {
        "name": series.candidate.name,
        "setting": series.setting,
        "is_peer": series.candidate.is_peer,
        "wrong": bool(series.wrong),
        "rounds": [{"step": step, "alone": alone} for step, alone in rounds],
        "added_seconds": series.cost if series.rounds else None,
        "optimizer": series.method.optimizer,
        "seconds_to_accuracy": seconds if seconds < math.inf else None,  # JSON has no infinity.
        "digits": [curve._asdict() for curve in series.curves],
    }
