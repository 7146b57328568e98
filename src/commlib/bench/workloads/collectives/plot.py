"""Draws results with matplotlib, which is optional."""

import math
from typing import Any

from commlib.bench.sizes import format_size
from commlib.bench.workloads.collectives.results import CollectiveResults

_MOST_TICKS = 8


def draw(suite: list[CollectiveResults]) -> Any:
    """Return a figure with each benchmark's time and bus bandwidth, and each candidate's line."""
    from matplotlib.figure import Figure

    panels = [
        (results, figure)
        for results in suite
        for figure in (["seconds", "bus_bandwidth"] if results.benchmark.is_sized else ["seconds"])
    ]
    panels.sort(key=lambda panel: not panel[0].benchmark.is_sized)  # Keeps the pairs together.
    columns = min(len(panels), 2 if len(panels) <= 6 else 4)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(5 * columns, 3.4 * rows + 0.4), layout="constrained")
    names = dict.fromkeys(c.name for results in suite for c in results.candidates)
    colors = {name: f"C{number}" for number, name in enumerate(names)}
    for number, (results, quantity) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        _draw_panel(axes, results, quantity, colors)
    plan = suite[0].plan
    figure.suptitle(
        f"{plan.ranks} ranks, {suite[0].dtype} on {plan.device}, transport {plan.transport}"
    )
    return figure


def _draw_panel(
    axes: Any, results: CollectiveResults, quantity: str, colors: dict[str, str]
) -> None:
    is_time = quantity == "seconds"
    axes.set_title(results.title)
    axes.set_ylabel("microseconds (less is better)" if is_time else "bus GB/s (more is better)")
    drawn = False
    for candidate in results.candidates:
        found = [getattr(results.figures(candidate, size), quantity) for size in results.sizes]
        values = [math.nan if v is None else v * (1e6 if is_time else 1e-9) for v in found]
        drawn |= any(found)
        label = candidate.name if any(v is not None for v in found) else f"{candidate.name}: none"
        style = {"color": colors[candidate.name], "label": label}
        if results.benchmark.is_sized:
            axes.plot(results.sizes, values, marker="o", markersize=4, **style)
        else:
            axes.bar(label, values, **style)
    if results.benchmark.is_sized:
        axes.set_yscale("log" if is_time and drawn else "linear")
        ticks = results.sizes[:: math.ceil(len(results.sizes) / _MOST_TICKS)]
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [format_size(size) for size in ticks], fontsize="small")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
