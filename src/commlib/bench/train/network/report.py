"""Presents the comparison between hosts, as tables or as JSON."""

import dataclasses
import json
import math
import statistics
from collections.abc import Callable
from typing import Any

from commlib.bench.report import describe_host, new_table, show
from commlib.bench.train.network.results import Results, Series
from commlib.bench.train.report import print_goals


def print_table(results: Results) -> None:
    plan = results.plan
    alone = statistics.median(one.alone for each in results.series for one in each.rounds)
    print(f"training on {plan.hosts}, ranks: {plan.ranks}")
    print(
        f"an encoder of {results.gradient_bytes / 1e6:.1f} MB, whose step takes {1e3 * alone:,.0f} "
        f"ms with no communication; median of rounds: {plan.rounds}"
    )
    _print_rows(results, _encoder_cells, "added to a step, ms", "times less")
    print(f"the digits; median time and mean final accuracy of seeds: {plan.seeds}")
    _print_rows(results, _digits_cells, f"to {plan.accuracy:.0%}, s", "accuracy")
    print_goals(results.goals())
    print(results.versions)
    for name in dict.fromkeys(each.candidate.name for each in results.series if each.wrong):
        print(f"{name} left its ranks with different weights.")


def _print_rows(results: Results, cells: Callable[[Results, str], list[str]], *titles: str) -> None:
    table = new_table("", *titles, "best setting")
    table.columns[0].justify = table.columns[-1].justify = "left"
    for name in results.names:
        table.add_row(name, *cells(results, name))
    show(table)


def _encoder_cells(results: Results, name: str) -> list[str]:
    if not (series := results.lightest(name)):
        return ["WRONG"]
    share = results.share_of_uncompressed(name)
    gain = f"{1 / share:.1f}" if share and share > 0 else "-"
    return [f"{1e3 * series.added:,.0f}", gain, series.candidate.setting]


def _digits_cells(results: Results, name: str) -> list[str]:
    if not (series := results.quickest(name)):
        return ["WRONG"]
    seconds, candidate = results.seconds_to_accuracy(series), series.candidate
    return [
        f"{seconds:.2f}" if seconds < math.inf else "never",
        f"{series.accuracy:.1%}",
        ", ".join(filter(None, [candidate.optimizer, candidate.setting])),
    ]


def to_json(results: Results) -> str:
    document = {
        "benchmark": "train between hosts",
        "plan": dataclasses.asdict(results.plan),
        "host": describe_host(),
        "versions": results.versions,
        "model": {"bytes": results.gradient_bytes},
        "passed": results.passed,
        "goals": [
            {**dataclasses.asdict(goal), "value": _finite(goal.value), "met": goal.met}
            for goal in results.goals()
        ],
        "series": [_describe(results, series) for series in results.series],
    }
    return json.dumps(document, indent=2) + "\n"


def _describe(results: Results, series: Series) -> dict[str, Any]:
    return {
        "name": series.candidate.name,
        "setting": series.candidate.setting,
        "is_peer": series.candidate.is_peer,
        "wrong": series.wrong,
        "rounds": [one._asdict() for one in series.rounds],
        "added_seconds": series.added if series.rounds else None,
        "optimizer": series.candidate.optimizer,
        "seconds_to_accuracy": (
            _finite(results.seconds_to_accuracy(series)) if series.curves else None
        ),
        "digits": [curve._asdict() for curve in series.curves],
    }


def _finite(value: float | None) -> float | None:
    """JSON has no infinity."""
    return None if value == math.inf else value
