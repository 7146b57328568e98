"""The tables, the JSON and the CSV of the collectives."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from commlib.bench.candidates import Candidate
from commlib.bench.report import (
    SHARED_GPUS_NOTE,
    Report,
    Table,
    describe_host,
    format_number,
    format_ratio,
)
from commlib.bench.sizes import format_size
from commlib.bench.worker.collectives.benchmarks import REUSED
from commlib.bench.workloads.collectives import plot
from commlib.bench.workloads.collectives.results import CollectiveResults, Figures


def build_report(suite: list[CollectiveResults], plan: dict[str, Any], details: bool) -> Report:
    """The JSON is one benchmark's document, or has a list of theirs under "benchmarks"."""
    passed = all(results.passed for results in suite)
    groups = [list(group) for _, group in itertools.groupby(suite, lambda each: each.benchmark)]
    documents = [_document(group, plan) for group in groups]
    return Report(
        passed=passed,
        text=[*_heading(suite), *_sections(groups, details)],
        notes=list(dict.fromkeys(note for results in suite for note in results.notes)),
        document=documents[0] if len(groups) == 1 else {"passed": passed, "benchmarks": documents},
        rows=[row for results in suite for row in _rows(results)],
        draw=functools.partial(plot.draw, suite),
    )


def _heading(suite: list[CollectiveResults]) -> Iterator[str]:
    first, plan = suite[0], suite[0].plan
    yield (
        f"{first.dtype} on {plan.device}, ranks: {plan.ranks}, transport: {plan.transport}, "
        f"rounds: {plan.rounds}\nTimes are microseconds and bandwidths GB/s. The mean, median and "
        "p99 are of single calls;\nall other figures are of calls back to back."
    )
    if any(results.buffers != REUSED for results in suite):
        yield (
            "With rewritten or fresh buffers, each input is written before the call and each "
            "result read after it.\nThe gross time includes that work, and the other figures "
            "leave out what it takes with no call."
        )
    if first.host_time:
        yield "These are host times: they end when a call returns, whatever the device has to do."
    if plan.share_gpus:
        yield SHARED_GPUS_NOTE
    if any(candidate.is_peer for candidate in first.candidates):
        yield "The speed-up is the best peer's time over commlib's."
        yield "; ".join(dict.fromkeys(each.version for each in first.candidates))
    for candidate in first.candidates if plan.transport == "ucx" else []:
        if usage := first.ucx_usage.get(candidate.name):
            yield f"{candidate.name} used {', '.join(sorted(usage))}"


def _sections(groups: list[list[CollectiveResults]], details: bool) -> Iterator[str | Table]:
    """A group has the results of one benchmark, for each way to treat the buffers."""
    for group in groups:
        for results in group:
            yield f"\n{results.title}: {results.benchmark.summary}"
            if results.ranks:
                yield _ranks(results)
            yield _details(results, details)
            # Without a peer it would only repeat the times of the first table.
            if any(candidate.is_peer for candidate in results.candidates):
                yield _side_by_side(results)
        shown = [] if group is groups[0] else group[0].missing
        yield from (note for note in group[0].notes if note not in shown)


def _ranks(results: CollectiveResults) -> Table:
    table = Table("rank", "host", "local rank", "device")
    for rank in results.ranks:
        table.add_row(*(str(rank[key]) for key in ("rank", "host", "local_rank", "device")))
    return table


def _details(results: CollectiveResults, of_peers: bool) -> Table:
    others = {name: name for name in ("mean", "median", "p99")}
    if results.buffers != REUSED:
        others = {"gross": "gross_seconds"}
    headers = ["library", "size", "time", *others, "algbw", "busbw", "wrong"]
    table = Table(*headers, *["setting"] * of_peers, left=[len(headers)])
    for candidate in results.candidates:
        for size in results.sizes if of_peers or not candidate.is_peer else []:
            at = results.figures(candidate, size)
            table.add_row(
                candidate.name,
                format_size(at.actual_bytes),
                _time(at),
                *(format_number(getattr(at, name), 1e6) for name in others.values()),
                *(format_number(rate, 1e-9) for rate in (at.algorithm_bandwidth, at.bus_bandwidth)),
                str(at.wrong) if at.wrong or at.setting else "-",
                *[at.setting or ""] * of_peers,
            )
    return table


def _side_by_side(results: CollectiveResults) -> Table:
    candidates = results.candidates
    as_rate = results.benchmark.is_windowed and not results.host_time
    compared = [c for c in candidates if not c.is_peer]
    names = [f"{c.name}\nGB/s" if as_rate else c.name for c in candidates]
    table = Table("size", *names, *(f"{c.name}\nspeed-up" for c in compared))
    for size in results.sizes:
        row = [results.figures(candidate, size) for candidate in candidates]
        cells = [
            format_number(at.algorithm_bandwidth, 1e-9) if as_rate and not at.wrong else _time(at)
            for at in row
        ]
        ratios = [format_ratio(results.speedup(candidate, size)) for candidate in compared]
        table.add_row(format_size(row[0].actual_bytes), *cells, *ratios)
    if compared and len(results.sizes) > 1:
        means = [format_ratio(results.mean_speedup(candidate)) for candidate in compared]
        table.add_row("geomean", *[""] * len(candidates), *means)
    return table


def _time(figures: Figures) -> str:
    return "WRONG" if figures.wrong else format_number(figures.seconds, 1e6)


def _rows(results: CollectiveResults) -> Iterator[dict[str, Any]]:
    plan = results.plan
    for candidate in results.candidates:
        labels = {
            "benchmark": results.benchmark.name,
            "library": candidate.name,
            "ranks": plan.ranks,
            "device": plan.device,
            "dtype": results.dtype,
            "transport": plan.transport,
        }
        for size in results.sizes:
            yield labels | asdict(results.figures(candidate, size)) | {"buffers": results.buffers}


def _document(group: list[CollectiveResults], plan: dict[str, Any]) -> dict[str, Any]:
    """Its "contenders" are those of the first way to treat the buffers. "buffers" has all ways."""
    results = group[0]
    by_buffers = {each.buffers: [_describe(each, c) for c in each.candidates] for each in group}
    return {
        "collective": results.benchmark.name,
        "plan": plan,
        "host": describe_host(),
        "passed": all(each.passed for each in group),
        "notes": results.notes,
        **({"ranks": results.ranks} if results.ranks else {}),
        "contenders": by_buffers[results.buffers],
        "buffers": by_buffers,
    }


def _describe(results: CollectiveResults, candidate: Candidate) -> dict[str, Any]:
    def at(size: int) -> dict[str, Any]:
        rounds = {s.setting: s.rounds for s in results.of(candidate.name, size) if s.rounds}
        return {**asdict(results.figures(candidate, size)), "rounds": rounds}

    return {
        "name": candidate.name,
        "version": candidate.version,
        "peer": candidate.is_peer,
        "ucx": sorted(results.ucx_usage.get(candidate.name, ())),
        "mean_speedup": results.mean_speedup(candidate),
        "sizes": [at(size) for size in results.sizes],
    }
