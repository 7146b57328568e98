"""Draws accuracy against time with matplotlib, which is optional."""

import itertools
from typing import Any

from commlib.bench.worker.slow_network.methods import UNCOMPRESSED
from commlib.bench.workloads.slow_network.results import MethodSeries, SlowNetworkResults

_PANELS = {"compression": "compressors", "algorithm": "algorithms"}
_PEERS_DASHES = [":", "-.", "--", (0, (8, 2))]
_POINTS_SHOWN = 20


def draw(results: SlowNetworkResults) -> Any:
    """Return a figure of each candidate's best setting, with PyTorch's in every panel."""
    from matplotlib.figure import Figure

    best = [found for each in results.candidates if (found := results.fastest_to_learn(each.name))]
    figure = Figure(figsize=(9, 8), layout="constrained")
    for axes, kind in zip(figure.subplots(len(_PANELS), sharex=True), _PANELS, strict=True):
        dashes = itertools.cycle(_PEERS_DASHES)
        for series in best:
            if series.candidate.is_peer:
                _draw_mean(axes, series, color="black", linestyle=next(dashes), linewidth=1)
            elif series.method.kind == kind or series.candidate.name == UNCOMPRESSED.name:
                _draw_mean(axes, series)
        target = 100 * results.accuracy
        axes.axhline(target, color="gray", linewidth=0.5)
        axes.set(title=_PANELS[kind], ylabel="held-out digits right, %", xscale="log")
        axes.set_ylim(max(0, target - _POINTS_SHOWN), 100)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.supxlabel(f"seconds on {results.plan.ranks} ranks; mean of seeds: {results.seeds}")
    return figure


def _draw_mean(axes: Any, series: MethodSeries, **style: Any) -> None:
    import numpy as np

    seconds, accuracies = np.mean(series.curves, axis=0)
    axes.plot(seconds, 100 * accuracies, label=series.candidate.name, **style)
