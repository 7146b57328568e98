"""Draws accuracy against time with matplotlib, which is optional."""

import itertools
from typing import Any

import numpy as np

from commlib.bench.train.network.candidates import UNCOMPRESSED
from commlib.bench.train.network.results import Results, Series

_PANELS = {"compression": "compressors", "algorithm": "algorithms"}
_PEERS_DASHES = [":", "-.", "--", (0, (8, 2))]
_POINTS_SHOWN = 20


def save(results: Results, path: str) -> None:
    from matplotlib import rc_context

    # Text that stays text makes an SVG a third of the size.
    with rc_context({"svg.fonttype": "none"}):
        draw(results).savefig(path, dpi=150)


def draw(results: Results) -> Any:
    """Return a figure of each candidate's best setting, with PyTorch's in every panel."""
    from matplotlib.figure import Figure

    best = [series for name in results.names if (series := results.quickest(name))]
    figure = Figure(figsize=(9, 8), layout="constrained")
    for axes, kind in zip(figure.subplots(len(_PANELS), sharex=True), _PANELS, strict=True):
        dashes = itertools.cycle(_PEERS_DASHES)
        for series in best:
            if series.candidate.is_peer:
                _draw_mean(axes, series, color="black", linestyle=next(dashes), linewidth=1)
            elif series.candidate.kind == kind or series.candidate.name == UNCOMPRESSED.name:
                _draw_mean(axes, series)
        target = 100 * results.plan.accuracy
        axes.axhline(target, color="gray", linewidth=0.5)
        axes.set(title=_PANELS[kind], ylabel="held-out digits right, %", xscale="log")
        axes.set_ylim(max(0, target - _POINTS_SHOWN), 100)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.supxlabel(f"seconds on {results.plan.ranks} ranks; mean of seeds: {results.plan.seeds}")
    return figure


def _draw_mean(axes: Any, series: Series, **style: Any) -> None:
    seconds, accuracies = np.mean(series.curves, axis=0)
    axes.plot(seconds, 100 * accuracies, label=series.candidate.name, **style)
