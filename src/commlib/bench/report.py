"""A benchmark's report, and its forms: tables, JSON, CSV and a plot."""

import csv
import io
import json
import os
import platform
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

#: Of the JSON. Fields may be added without changing it.
VERSION = 1
SHARED_GPUS_NOTE = "Ranks may share a GPU, so NCCL used sockets on loopback."


class Table:
    def __init__(self, *headers: str, left: Collection[int] = ()) -> None:
        """The columns with the indices `left` are aligned to the left."""
        self._headers, self._left = headers, left
        self._rows: list[Sequence[str]] = []

    def add_row(self, *cells: str) -> None:
        self._rows.append(cells)

    def show(self) -> None:
        from rich import box, console, table, text

        drawn = table.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index, header in enumerate(self._headers):
            drawn.add_column(text.Text(header), justify="left" if index in self._left else "right")
        for row in self._rows:
            drawn.add_row(*row)
        # Wide enough for any table: on a narrow terminal rich would cut digits off.
        console.Console(width=1000, highlight=False, markup=False, emoji=False).print(drawn)


@dataclass(frozen=True)
class Outputs:
    """The files that were asked for. JSON or CSV may go to "-", in place of the tables."""

    json: str | None = None
    csv: str | None = None
    plot: str | None = None

    def __post_init__(self) -> None:
        places = {path if path == "-" else Path(path).resolve() for path in self.paths}
        if len(places) < len(self.paths):
            raise ValueError("the outputs each need a place of their own")
        if self.plot is not None:
            _check_plot_format(self.plot)

    @property
    def paths(self) -> list[str]:
        return [path for path in (self.json, self.csv, self.plot) if path is not None]

    def check_writable(self) -> None:
        for path in self.paths:
            if path != "-":
                check_writable(path)


@dataclass(kw_only=True)
class Report:
    passed: bool
    #: The lines and the tables, for people.
    text: list[str | Table]
    #: The lines of `text` that go to stderr where JSON or CSV takes its place.
    notes: Sequence[str] = ()
    #: The JSON, and the rows of the CSV.
    document: dict[str, Any] = field(default_factory=dict)
    rows: Sequence[dict[str, Any]] = ()
    #: Returns a figure of matplotlib's.
    draw: Callable[[], Any] | None = None

    def show(self) -> None:
        for part in self.text:
            if isinstance(part, Table):
                part.show()
            else:
                print(part)

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **self.document}, indent=2) + "\n"

    def to_csv(self) -> str:
        """A missing figure is an empty cell."""
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self.rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        return text.getvalue()

    def write(self, outputs: Outputs) -> None:
        if "-" in outputs.paths:
            for note in self.notes:
                print(note, file=sys.stderr)
        else:
            self.show()
        for path, convert in [(outputs.json, self.to_json), (outputs.csv, self.to_csv)]:
            if path == "-":
                sys.stdout.write(convert())
            elif path is not None:
                Path(path).write_text(convert())
        if outputs.plot is not None and self.draw is not None:
            from matplotlib import rc_context

            # Text that stays text makes an SVG a third of the size.
            with rc_context({"svg.fonttype": "none"}):
                self.draw().savefig(outputs.plot, dpi=150)


def check_writable(path: str) -> None:
    """Raise now, so that minutes of measuring are not lost to a wrong path."""
    is_new = not os.path.lexists(path)
    try:
        open(path, "a").close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from None
    if is_new:
        os.remove(path)


def describe_host() -> dict[str, Any]:
    return {"platform": platform.platform(), "cores": len(os.sched_getaffinity(0))}


def format_number(value: float | None, scale: float = 1) -> str:
    if value is None:
        return "-"
    value *= scale
    return f"{value:,.{3 if value < 1 else 2 if value < 10 else 1 if value < 100 else 0}f}"


def format_ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _check_plot_format(path: str) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ValueError(
            "--plot needs matplotlib: install matplotlib-base with conda, or commlib[plot] with pip"
        ) from None
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot takes its format from an ending such as .png or .svg: {path!r}")
