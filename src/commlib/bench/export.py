"""Writes results for other programs, as JSON or CSV."""

import csv
import dataclasses
import io
import json
from typing import Any

from commlib.bench.candidates import Candidate
from commlib.bench.report import describe_host
from commlib.bench.results import Figures, Results

#: Of the JSON. Fields may be added without changing it.
VERSION = 1


def to_json(suite: list[Results]) -> str:
    """Return one benchmark's document, or for several a list of theirs under "benchmarks"."""
    documents = [_document(results) for results in suite]
    passed = all(results.passed for results in suite)
    whole = documents[0] if len(suite) == 1 else {"passed": passed, "benchmarks": documents}
    return json.dumps({"version": VERSION, **whole}, indent=2) + "\n"


def to_csv(suite: list[Results]) -> str:
    """Return a row for each benchmark, candidate and size. A missing figure is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    figures = [field.name for field in dataclasses.fields(Figures)]
    writer.writerow(["benchmark", "library", "ranks", "device", "dtype", "transport", *figures])
    for results in suite:
        plan = results.plan
        for candidate in results.candidates:
            labels = [results.benchmark.name, candidate.name]
            labels += [str(plan.ranks), plan.device, plan.dtype, plan.transport]
            for size in results.sizes:
                writer.writerow([*labels, *dataclasses.astuple(results.figures(candidate, size))])
    return text.getvalue()


def _document(results: Results) -> dict[str, Any]:
    plan = dataclasses.asdict(results.plan)
    del plan["ssh"]  # It may name private files, and figures get passed around.
    return {
        "collective": results.benchmark.name,
        "plan": plan,
        "host": describe_host(),
        "passed": results.passed,
        "notes": results.notes,
        **({"ranks": results.ranks} if results.ranks else {}),
        "contenders": [_describe(results, candidate) for candidate in results.candidates],
    }


def _describe(results: Results, candidate: Candidate) -> dict[str, Any]:
    def at(size: int) -> dict[str, Any]:
        rounds = {s.setting: s.rounds for s in results.series(candidate, size) if s.rounds}
        return {**dataclasses.asdict(results.figures(candidate, size)), "rounds": rounds}

    return {
        "name": candidate.name,
        "version": candidate.version,
        "peer": candidate.is_peer,
        "ucx": sorted(results.ucx_usage.get(candidate.name, ())),
        "mean_speedup": results.mean_speedup(candidate),
        "sizes": [at(size) for size in results.sizes],
    }
