"""Times a jitted allreduce on two ranks, beside mpi4jax, and prints the goal for it."""

import argparse
import os
import sys
from dataclasses import replace
from typing import Any

from benchmarks import goals, python_path
from benchmarks.jax_calls import LOOP_LENGTH
from commlib.bench import mpi_settings, progress
from commlib.bench.candidates import Candidate, UnavailableError
from commlib.bench.harness import Harness
from commlib.bench.peers import python_in
from commlib.bench.plan import Plan
from commlib.bench.report import Outputs, Report, Table, describe_host, format_number
from commlib.bench.sizes import format_size, parse_sizes
from commlib.bench.workers import library_version
from commlib.bench.workloads.collectives.results import CollectiveResults
from commlib.bench.workloads.collectives.workload import Collectives, commlib_candidate

OURS, PEER = "commlib", "mpi4jax"
_PROGRAM = "benchmarks.jax_calls.worker"
_SMALL = 1 << 10


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jax_calls", description=__doc__)
    add = parser.add_argument
    add("--mpi4jax", metavar="ENV", required=True, help="an environment with it and Open MPI")
    add("--sizes", default="8,1KiB,256KiB,4MiB", help="(default: %(default)s)")
    add("--rounds", type=int, default=9, help="report the median of this many (default: 9)")
    add("--json", metavar="FILE", help="also write every figure to FILE; - prints only that")
    args = parser.parse_args()
    # The workers inherit these.
    os.environ.update(PYTHONPATH=python_path(), JAX_PLATFORMS="cpu")
    try:
        plan, outputs = Plan(rounds=args.rounds, start_timeout=300), Outputs(args.json)
        once = Collectives(sizes=parse_sizes(args.sizes))
        outputs.check_writable()
        candidates = _candidates(plan, python_in(args.mpi4jax))
    except (ValueError, UnavailableError) as error:
        parser.error(str(error))
    with Harness(plan, candidates, []) as harness:
        single, loop = (
            workload.measure(harness, progress.hidden)[0]
            for workload in (once, Collectives(sizes=(8,), variant="loop"))
        )
    report = _report(single, loop)
    report.write(outputs)
    return 0 if report.passed else 1


def _candidates(plan: Plan, python: str) -> list[Candidate]:
    ours = replace(commlib_candidate(plan), library="commlib.jax", program=_PROGRAM)
    mpi = [each for each in mpi_settings.open_mpi(plan, python) if each.name in ("ob1", "ucx")]
    inline = {"JAX_CPU_ENABLE_ASYNC_DISPATCH": "0"}
    mpi += [replace(s, name=f"{s.name}, no async dispatch", env={**s.env, **inline}) for s in mpi]
    peer = Candidate(PEER, "mpi4jax", _PROGRAM, mpi, python, is_peer=True)
    return [replace(each, version=library_version(plan, each)) for each in (ours, peer)]


def _report(single: CollectiveResults, loop: CollectiveResults) -> Report:
    rows = {format_size(size): _microseconds(single, size) for size in single.sizes}
    found = [
        goals.Goal(f"{label}: {OURS} over {PEER}", goals.ratio(row.get(OURS), row.get(PEER)), 1)
        for size, (label, row) in zip(single.sizes, rows.items(), strict=True)
        if size <= _SMALL
    ]
    rows[f"8 B, in a loop of {LOOP_LENGTH}"] = _microseconds(loop, 8, LOOP_LENGTH)
    table = Table("float32 allreduce", OURS, PEER, left=[0])
    for label, row in rows.items():
        table.add_row(label, *(format_number(row.get(name)) for name in (OURS, PEER)))
    notes, passed = list(dict.fromkeys([*single.notes, *loop.notes])), single.passed and loop.passed
    text: list[str | Table] = [
        f"Microseconds a call on two ranks, as the median of {single.plan.rounds} rounds.",
        "; ".join(each.version for each in single.candidates),
        table,
        goals.table(found),
        *notes,
    ]
    document: dict[str, Any] = {
        "host": describe_host(),
        "passed": passed,
        "notes": notes,
        "microseconds": rows,
        "goals": [goal.as_json() for goal in found],
    }
    return Report(passed=passed, text=text, notes=notes, document=document)


def _microseconds(results: CollectiveResults, size: int, calls: int = 1) -> dict[str, float]:
    """Return each candidate's at its best setting, if it was right and finished."""
    best = {name: results.best(name, size) for name in (OURS, PEER)}
    return {name: series.seconds * 1e6 / calls for name, series in best.items() if series}


if __name__ == "__main__":
    sys.exit(main())
