"""The table and the JSON of the training benchmark."""

from collections.abc import Iterator
from typing import Any

from commlib.bench.report import SHARED_GPUS_NOTE, Report, Table, describe_host, format_ratio
from commlib.bench.workloads.training.candidates import BASELINE, OURS, PEERS
from commlib.bench.workloads.training.results import Spread, StepSeries, TrainingResults


def build_report(results: TrainingResults, plan: dict[str, Any]) -> Report:
    document = {
        "benchmark": "train",
        "plan": plan,
        "host": describe_host(),
        "model": {"tensors": len(results.tensors), "bytes": sum(results.tensors)},
        "passed": results.passed,
        "notes": results.notes,
        "series": [_describe(results, series) for series in results.series],
    }
    text = [*_text(results), *results.notes]
    return Report(passed=results.passed, text=text, notes=results.notes, document=document)


def _text(results: TrainingResults) -> Iterator[str | Table]:
    plan = results.plan
    yield (
        f"training a Transformer encoder: {len(results.tensors)} tensors, "
        f"{sum(results.tensors) / 1e6:.0f} MB, ranks: {plan.ranks}, device: {plan.device}\n"
        f"median (quartiles) of rounds: {plan.rounds}"
    )
    if plan.share_gpus:
        yield SHARED_GPUS_NOTE
    ratio = f"{'step' if plan.device == 'cuda' else 'added'}, over\n{results.first_peer}"
    headers = ["", "step, ms", "added, ms", ratio, "small\nallreduce, us"]
    headers += ["extra\nmemory, MB", "growth,\nKiB", "setting"]
    table = Table(*headers, left=[0, len(headers) - 1])
    for series in results.of(BASELINE):
        step = _spread_cell(Spread.of(series.rounds) if series.is_valid else None, 1e3)
        table.add_row(BASELINE, step, *[""] * (len(headers) - 3), series.version)
    for name in (*OURS, *PEERS[plan.device].values()):
        table.add_row(name, *_cells(results, name))
    yield table
    if results.passed:
        yield "Every candidate with figures reached the weights of one process on the whole batch."
    yield "; ".join(dict.fromkeys(series.version for series in results.series))


def _cells(results: TrainingResults, name: str) -> list[str]:
    if results.wrong(name):
        return ["WRONG"]
    if (best := results.best(name)) is None:
        return ["-"]
    small = results.small(name)
    return [
        _spread_cell(Spread.of(best.rounds), 1e3),
        _spread_cell(best.added, 1e3),
        format_ratio(results.ratio(best)),
        _spread_cell(small, 1e6) if small else "",
        "-" if best.extra_memory is None else f"{best.extra_memory / 1e6:.1f}",
        "" if best.growth is None else f"{best.growth / 1024:,.0f}",
        best.setting,
    ]


def _spread_cell(spread: Spread | None, scale: float) -> str:
    if spread is None:
        return "-"
    low, median, high = (f"{value * scale:,.1f}" for value in spread)
    return f"{median} ({low} to {high})"


def _describe(results: TrainingResults, series: StepSeries) -> dict[str, Any]:
    return {
        "name": series.candidate.name,
        "setting": series.setting,
        "version": series.version,
        "wrong": bool(series.wrong),
        "failed": series.failed,
        "weight_error": series.weight_error,
        "added_seconds": series.added and series.added._asdict(),
        "ratio_to_peer": results.ratio(series),
        "extra_bytes": series.extra_memory,
        "step_rounds": series.rounds,
        "small_allreduce_rounds": series.small,
        "soak_bytes": series.soak,
    }
