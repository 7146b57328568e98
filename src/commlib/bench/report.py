"""Presents a benchmark's results as tables."""

import os
import platform
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from commlib.bench.results import Figures, Results
from commlib.bench.sizes import format_size

SHARING = "Ranks may share a GPU, so NCCL used sockets on loopback."


def print_tables(suite: list[Results], details: bool = False) -> None:
    """Print each benchmark. The peers' spread and bandwidth come only with `details`."""
    first, plan = suite[0], suite[0].plan
    print(
        f"{plan.dtype} on {plan.device}, ranks: {plan.ranks}, transport: {plan.transport}, "
        f"rounds: {plan.rounds}\nTimes are microseconds and bandwidths GB/s. The mean, median and "
        "p99 are of single calls;\nall other figures are of calls back to back."
    )
    if plan.host_time:
        print("These are host times: they end when a call returns, whatever the device has to do.")
    if plan.share_gpus:
        print(SHARING)
    if any(candidate.is_peer for candidate in first.candidates):
        print("The speed-up is the best peer's time over commlib's.")
        print("; ".join(dict.fromkeys(c.version for c in first.candidates)))
    for candidate in first.candidates if plan.transport == "ucx" else []:
        if usage := first.ucx_usage.get(candidate.name):
            print(f"{candidate.name} used {', '.join(sorted(usage))}")
    said: set[str] = set()
    for results in suite:
        print(f"\n{results.benchmark.name}: {results.benchmark.summary}")
        if results.ranks:
            show(_ranks(results))
        show(_details(results, details))
        if len(results.candidates) > 1:
            show(_side_by_side(results))
        for note in results.notes:
            if note not in said or " is missing: " not in note:
                print(note)
            said.add(note)


def new_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(Text(header), justify="right")
    return table


def show(table: Table) -> None:
    # Wide enough for any table: on a narrow terminal rich would cut digits off.
    Console(width=1000, highlight=False, markup=False, emoji=False).print(table)


def describe_host() -> dict[str, Any]:
    return {"platform": platform.platform(), "cores": len(os.sched_getaffinity(0))}


def format_number(value: float | None, scale: float = 1) -> str:
    if value is None:
        return "-"
    value *= scale
    return f"{value:,.{3 if value < 1 else 2 if value < 10 else 1 if value < 100 else 0}f}"


def _ranks(results: Results) -> Table:
    table = new_table("rank", "host", "local rank", "device")
    for rank in results.ranks:
        table.add_row(*(str(rank[key]) for key in ("rank", "host", "local_rank", "device")))
    return table


def _details(results: Results, of_peers: bool) -> Table:
    table = new_table("library", "size", "time", "mean", "median", "p99", "algbw", "busbw", "wrong")
    if of_peers:
        table.add_column("setting")
    for candidate in results.candidates:
        for size in results.sizes if of_peers or not candidate.is_peer else []:
            at = results.figures(candidate, size)
            table.add_row(
                candidate.name,
                format_size(at.actual_bytes),
                _time(at),
                *(format_number(seconds, 1e6) for seconds in (at.mean, at.median, at.p99)),
                *(format_number(rate, 1e-9) for rate in (at.algorithm_bandwidth, at.bus_bandwidth)),
                str(at.wrong) if at.wrong or at.setting else "-",
                *([at.setting] if of_peers else []),
            )
    return table


def _side_by_side(results: Results) -> Table:
    candidates = results.candidates
    as_rate = results.benchmark.is_windowed and not results.plan.host_time
    has_peers = any(candidate.is_peer for candidate in candidates)
    compared = [c for c in candidates if has_peers and not c.is_peer]
    names = [f"{c.name}\nGB/s" if as_rate else c.name for c in candidates]
    table = new_table("size", *names, *(f"{c.name}\nspeed-up" for c in compared))
    for size in results.sizes:
        row = [results.figures(candidate, size) for candidate in candidates]
        cells = [
            format_number(at.algorithm_bandwidth, 1e-9) if as_rate and not at.wrong else _time(at)
            for at in row
        ]
        ratios = [_ratio(results.speedup(candidate, size)) for candidate in compared]
        table.add_row(format_size(row[0].actual_bytes), *cells, *ratios)
    if compared and len(results.sizes) > 1:
        means = [_ratio(results.mean_speedup(candidate)) for candidate in compared]
        table.add_row("geomean", *[""] * len(candidates), *means)
    return table


def _time(figures: Figures) -> str:
    return "WRONG" if figures.wrong else format_number(figures.seconds, 1e6)


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"
