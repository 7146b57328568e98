"""Presents the training benchmark's results, as tables or as JSON."""

import dataclasses
import json
from typing import Any

from commlib.bench.report import SHARING, describe_host, new_table, show
from commlib.bench.train.candidates import NAMES, PEERS
from commlib.bench.train.goals import Goal, goals
from commlib.bench.train.results import Results, Series, Spread

_VERDICTS = {True: "met", False: "MISSED", None: "not measured"}


def print_table(results: Results) -> None:
    plan = results.plan
    print(
        f"training a Transformer encoder: {results.tensors} tensors, "
        f"{results.gradient_bytes / 1e6:.0f} MB, ranks: {plan.ranks}, device: {plan.device}\n"
        f"median (quartiles) of rounds: {plan.rounds}"
    )
    if plan.share_gpus:
        print(SHARING)
    table = new_table("", "step, ms", "added, ms", "small allreduce, us", "extra memory, MB")
    table.columns[0].justify = "left"
    table.add_column("setting")
    for series in results.of("none"):
        step = _spread_cell(Spread.of(series.steps) if series.valid else None, 1e3)
        table.add_row(NAMES["none"], step, "", "", "", series.version)
    for library in ("ddp-commlib", "optimizer", *PEERS[plan.device]):
        table.add_row(NAMES[library], *_cells(results, library))
    show(table)

    print_goals(goals(results))

    if results.passed:
        print("Every candidate with figures reached the weights of one process on the whole batch.")
    print("; ".join(dict.fromkeys(series.version for series in results.series)))
    for note in dict.fromkeys(results.notes):
        print(note)


def print_goals(all_goals: list[Goal]) -> None:
    table = new_table("goal", "measured", "at most", "")
    table.columns[0].justify = "left"
    for goal in all_goals:
        value = "-" if goal.value is None else f"{goal.value:,.2f}"
        table.add_row(goal.what, value, f"{goal.limit:.3g}", _VERDICTS[goal.met])
    show(table)


def _cells(results: Results, library: str) -> list[str]:
    if any(series.wrong for series in results.of(library)):
        return ["WRONG"]
    if (best := results.best(library)) is None:
        return ["-"]
    small, extra = results.small(library), results.extra_memory(best)
    return [
        _spread_cell(Spread.of(best.steps), 1e3),
        _spread_cell(results.added(best), 1e3),
        _spread_cell(small, 1e6) if small else "",
        "-" if extra is None else f"{extra / 1e6:.1f}",
        best.setting.name,
    ]


def _spread_cell(spread: Spread | None, scale: float) -> str:
    if spread is None:
        return "-"
    low, median, high = (f"{value * scale:,.1f}" for value in spread)
    return f"{median} ({low} to {high})"


def to_json(results: Results) -> str:
    document = {
        "benchmark": "train",
        "plan": dataclasses.asdict(results.plan),
        "host": describe_host(),
        "model": {"tensors": results.tensors, "bytes": results.gradient_bytes},
        "passed": results.passed,
        "notes": results.notes,
        "goals": [{**dataclasses.asdict(goal), "met": goal.met} for goal in goals(results)],
        "series": [_describe(results, series) for series in results.series],
    }
    return json.dumps(document, indent=2) + "\n"


def _describe(results: Results, series: Series) -> dict[str, Any]:
    added = results.added(series)
    return {
        "name": series.candidate.name,
        "setting": series.setting.name,
        "version": series.version,
        "wrong": series.wrong,
        "failed": series.failed,
        "weight_error": series.weight_error,
        "added_seconds": added and added._asdict(),
        "extra_bytes": results.extra_memory(series),
        "step_rounds": series.steps,
        "small_allreduce_rounds": series.small,
        "soak_bytes": series.soak,
    }
