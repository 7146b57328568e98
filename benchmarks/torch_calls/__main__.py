"""Times small calls and bfloat16 sums on two ranks, and prints the goals for them."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks import goals
from benchmarks.torch_calls import candidates
from benchmarks.torch_calls.candidates import (
    ARRAY,
    BACKEND,
    EMPTY,
    FUNCTION,
    GLOO,
    OPERATOR,
    TENSOR,
)
from commlib.bench import progress
from commlib.bench.harness import Harness
from commlib.bench.plan import Plan
from commlib.bench.report import Outputs, Report, Table, describe_host, format_number
from commlib.bench.sizes import format_size, parse_sizes
from commlib.bench.workloads.collectives.results import CollectiveResults
from commlib.bench.workloads.collectives.workload import Collectives


class Row(NamedTuple):
    label: str
    #: The microseconds of each candidate that was right, and finished.
    times: dict[str, float]

    def ratio(self, name: str, reference: str) -> float | None:
        return goals.ratio(self.times.get(name), self.times.get(reference))


_SMALL_CALLS = {
    "all_reduce": Collectives(("allreduce",), (8,)),
    "broadcast": Collectives(("broadcast",), (8,)),
    "all_gather": Collectives(("allgather",), (8,), variant="lists"),
    "all_gather_into_tensor": Collectives(("allgather",), (8,)),
    "reduce_scatter": Collectives(("reducescatter",), (8,), variant="lists"),
    "reduce_scatter_tensor": Collectives(("reducescatter",), (8,)),
}
_SMALL_COLUMNS = (ARRAY, TENSOR, BACKEND, EMPTY, GLOO)
_BFLOAT16_COLUMNS = (TENSOR, OPERATOR, BACKEND, FUNCTION, GLOO)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_calls", description=__doc__)
    add = parser.add_argument
    add("--sizes", default="16KiB:4MiB:2", help="of the bfloat16 sums (default: %(default)s)")
    add("--rounds", type=int, default=15, help="report the median of this many (default: 15)")
    add("--json", metavar="FILE", help="also write every figure to FILE; - prints only that")
    args = parser.parse_args()
    try:
        plan, outputs = Plan(rounds=args.rounds, start_timeout=300), Outputs(args.json)
        sums = Collectives(sizes=parse_sizes(args.sizes), dtype="bfloat16")
        outputs.check_writable()
    except ValueError as error:
        parser.error(str(error))
    report = _report(*_measure(plan, sums))
    report.write(outputs)
    return 0 if report.passed else 1


def _measure(
    plan: Plan, sums: Collectives
) -> tuple[dict[str, CollectiveResults], CollectiveResults]:
    found, missing = candidates.find(plan)
    with Harness(plan, found, missing) as harness:

        def run(label: str, workload: Collectives, names: Sequence[str]) -> CollectiveResults:
            print(f"timing {label}", file=sys.stderr)
            harness.candidates = [each for each in found if each.name in names]
            return workload.measure(harness, progress.hidden)[0]

        small = {
            # A communicator takes no lists.
            label: run(label, workload, _SMALL_COLUMNS[2 if workload.variant else 0 :])
            for label, workload in _SMALL_CALLS.items()
        }
        return small, run("bfloat16", sums, _BFLOAT16_COLUMNS)


def _report(small: dict[str, CollectiveResults], sums: CollectiveResults) -> Report:
    suite = [*small.values(), sums]
    calls = [_row(label, results, 8) for label, results in small.items()]
    sizes = [_row(format_size(size), sums, size) for size in sums.sizes]
    found = list(find_goals(calls, sizes))
    notes = list(dict.fromkeys(note for results in suite for note in results.notes))
    versions = dict.fromkeys(each.version for results in suite for each in results.candidates)
    passed = all(results.passed for results in suite)
    text: list[str | Table] = [
        f"Microseconds a call on two ranks, as the median of {sums.plan.rounds} rounds.",
        "; ".join(filter(None, versions)),
        _table("8 B of float32", _SMALL_COLUMNS, calls),
        _table("bfloat16 allreduce", _BFLOAT16_COLUMNS, sizes),
        goals.table(found),
        *notes,
    ]
    document: dict[str, Any] = {
        "host": describe_host(),
        "passed": passed,
        "notes": notes,
        "microseconds": dict([*calls, *sizes]),
        "goals": [goal.as_json() for goal in found],
    }
    return Report(passed=passed, text=text, notes=notes, document=document)


def _row(label: str, results: CollectiveResults, size: int) -> Row:
    best = {each.name: results.best(each.name, size) for each in results.candidates}
    return Row(label, {name: series.seconds * 1e6 for name, series in best.items() if series})


def _table(title: str, columns: Sequence[str], rows: Sequence[Row]) -> Table:
    table = Table(title, *columns, left=[0])
    for row in rows:
        table.add_row(row.label, *(format_number(row.times.get(name)) for name in columns))
    return table


def find_goals(calls: Sequence[Row], sizes: Sequence[Row]) -> Iterator[goals.Goal]:
    yield goals.Goal("comm.allreduce: a tensor over an array", calls[0].ratio(TENSOR, ARRAY), 3)
    for row in calls:
        what = f"dist.{row.label}: commlib over a group that does nothing"
        yield goals.Goal(what, row.ratio(BACKEND, EMPTY), 2.5)
    for call, ours, theirs in [
        ("dist.all_reduce", BACKEND, FUNCTION),
        ("comm.allreduce", TENSOR, OPERATOR),
    ]:
        for row in sizes:
            yield goals.Goal(f"{row.label}: {call} over {theirs}", row.ratio(ours, theirs), 1)


if __name__ == "__main__":
    sys.exit(main())
