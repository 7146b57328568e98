"""The table and the JSON of the generation benchmark."""

import statistics
from collections.abc import Iterator
from typing import Any

from commlib.bench.report import Report, Table, describe_host, format_number, format_ratio
from commlib.bench.workloads.generation.results import PEER, GenerationResults, TokenSeries

_TOKENS_SHOWN = 8


def build_report(results: GenerationResults, plan: dict[str, Any]) -> Report:
    document = {
        "benchmark": "generate",
        "plan": plan,
        "host": describe_host(),
        "model": {"parameters": results.shape.parameters},
        "passed": results.passed,
        "notes": results.notes,
        "text": results.text,
        "series": [_describe(results, series) for series in results.series],
    }
    text = [*_text(results), *results.notes]
    return Report(passed=results.passed, text=text, notes=results.notes, document=document)


def _text(results: GenerationResults) -> Iterator[str | Table]:
    shape, plan = results.shape, results.plan
    yield (
        f"generating with a Llama: {shape.parameters / 1e6:,.0f} million parameters in float32, "
        f"layers: {shape.layers}, width: {shape.width}\n"
        f"ranks: {plan.ranks}, batch: {results.batch}, median of rounds: {plan.rounds}"
    )
    headers = ["", "tokens\na second", f"over\n{PEER}", "step, ms", "in collectives,\nms"]
    table = Table(*headers, "without\nwaiting, ms", "first token,\nms", left=[0])
    for series in results.series:
        table.add_row(series.label, *_cells(results, series))
    yield table
    if results.passed:
        start = " ".join(map(str, results.text[0][:_TOKENS_SHOWN]))
        yield f"Every row with figures generated the same tokens, which start with: {start}"
    yield "; ".join(dict.fromkeys(series.version for series in results.series if series.version))


def _cells(results: GenerationResults, series: TokenSeries) -> list[str]:
    if not series.is_valid:
        return ["WRONG" if series.wrong else "-"]
    times = series.rounds, series.in_calls, series.without_waiting, series.prompt
    return [
        format_number(results.rate(series)),
        format_ratio(results.speedup(series)),
        *(format_number(statistics.median(each), 1e3) if any(each) else "" for each in times),
    ]


def _describe(results: GenerationResults, series: TokenSeries) -> dict[str, Any]:
    return {
        "name": series.candidate.name,
        "setting": series.setting,
        "version": series.version,
        "wrong": bool(series.wrong),
        "failed": series.failed,
        "tokens_per_second": results.rate(series),
        "speedup": results.speedup(series),
        "step_rounds": series.rounds,
        "in_collectives_rounds": series.in_calls,
        "without_waiting_rounds": series.without_waiting,
        "first_token_rounds": series.prompt,
    }
