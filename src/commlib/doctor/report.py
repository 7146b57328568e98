"""Prints the findings, for people or as JSON."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import groupby

import commlib
from commlib._util.text import counted
from commlib.doctor.findings import Finding, Status, healthy
from commlib.runtime.sinks import sink_for

FORMAT = 1
"""Incremented when a key of the JSON is removed or changes its meaning."""

_TITLES = {"rdma": "RDMA", "cuda": "CUDA", "borrowed": "External back ends"}
_COLOURS = {Status.OK: 32, Status.NOTE: 2, Status.WARNING: 33, Status.ERROR: 31}
_WIDTH = max(map(len, Status))


def show(findings: Sequence[Finding], as_json: bool) -> None:
    colour = os.isatty(1) and not os.environ.get("NO_COLOR")
    text = _json(findings) if as_json else "\n".join(_lines(findings, colour))
    with suppress(BrokenPipeError):  # The exit status still counts after `| head`.
        sink_for(sys.stdout).write(f"{text}\n".encode(errors="backslashreplace"))


def _json(findings: Sequence[Finding]) -> str:
    report = {
        "format": FORMAT,
        "commlib": commlib.__version__,
        "ok": healthy(findings),
        "findings": [asdict(finding) for finding in findings],
    }
    return json.dumps(report, indent=2)


def _lines(findings: Sequence[Finding], colour: bool) -> Iterator[str]:
    # Lines are not wrapped, so that paths and commands can be copied.
    margin = " " * (_WIDTH + 4)
    for section, members in groupby(findings, lambda finding: finding.check.partition(".")[0]):
        yield _TITLES.get(section, section.capitalize())
        for finding in members:
            label = finding.status.ljust(_WIDTH)
            if colour:
                label = f"\x1b[{_COLOURS[finding.status]}m{label}\x1b[0m"
            yield f"  {label}  {_escaped(finding.summary)}"
            yield from (f"{margin}  {_escaped(line)}" for line in finding.details)
            if finding.fix:
                yield f"{margin}fix: {_escaped(finding.fix)}"
        yield ""
    counts = Counter(finding.status for finding in findings)
    yield ", ".join(counted(counts[status], status) for status in (Status.ERROR, Status.WARNING))


def _escaped(text: str) -> str:
    """Escape control characters, since paths, names and logs come from outside."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
