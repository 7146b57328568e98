"""Times a float32 `psum` under `shard_map` on two ranks, on commlib and on JAX's Gloo."""

import argparse
import statistics
import sys
from collections.abc import Sequence

from benchmarks import goals, python_path
from commlib.bench.candidates import Candidate, Setting, commlib_run
from commlib.bench.harness import Harness
from commlib.bench.plan import Plan
from commlib.bench.report import Outputs, Report, Table, describe_host, format_number
from commlib.bench.results import Results, Series
from commlib.bench.sizes import format_size, parse_sizes

_OURS, _GLOO = "commlib", "Gloo"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jax_psum", description=__doc__)
    add = parser.add_argument
    add("--sizes", default="8:64MiB:2", help="of each rank's array (default: %(default)s)")
    add("--sums", type=int, default=1, help="in each call of the jitted function (default: 1)")
    add("--rounds", type=int, default=5, help="report the median of this many (default: 5)")
    add("--json", metavar="FILE", help="also write every figure to FILE; - prints only that")
    args = parser.parse_args()
    try:
        plan, outputs = Plan(rounds=args.rounds, timeout=60), Outputs(args.json)
        sizes = parse_sizes(args.sizes)
        if any(size % 4 for size in sizes) or not 1 <= args.sums <= 100:
            raise ValueError("sizes must be multiples of 4 bytes, and --sums from 1 to 100")
        outputs.check_writable()
    except ValueError as error:
        parser.error(str(error))
    report = _report(*_measure(plan, sizes, args.sums), args.sums)
    report.write(outputs)
    return 0 if report.passed else 1


def _candidate(name: str, plan: Plan) -> Candidate:
    env = {"PYTHONPATH": python_path()}
    # Gloo's threads starve each other when a rank has one core.
    settings = [
        Setting("bound", commlib_run(plan), env),
        Setting("unbound", [*commlib_run(plan), "--no-bind"], env),
    ]
    program = "benchmarks.jax_psum.rank"
    return Candidate(name, name.lower(), program, settings, is_peer=name != _OURS)


def _measure(plan: Plan, sizes: Sequence[int], sums: int) -> tuple[Results[Series], str]:
    """Return the figures and JAX's version. The libraries take turns at each size."""
    candidates = [_candidate(name, plan) for name in (_OURS, _GLOO)]
    series = {
        Series(candidate, setting.name, size): setting
        for size in sizes
        for candidate in candidates
        for setting in candidate.settings
    }
    with Harness(plan, candidates) as harness:
        for _ in range(plan.rounds):
            for each, setting in series.items():
                instance = harness.instance(each.candidate, setting)
                ranks = instance.call("measure", size=each.size, sums=sums, seconds=plan.seconds)
                each.rounds.append(ranks[0][0])
                each.wrong += sum(not is_right for _, is_right in ranks)
    results = Results(plan=plan, candidates=candidates, sizes=sizes, series=list(series))
    return results, instance.ranks[0]["version"]


def _report(results: Results[Series], version: str, sums: int) -> Report:
    table = Table("size", _OURS, _GLOO, f"{_GLOO} over {_OURS}")
    microseconds, ratios = {}, []
    for size in results.sizes:
        best = {name: results.best(name, size) for name in (_OURS, _GLOO)}
        times = {name: series.seconds * 1e6 for name, series in best.items() if series}
        ratios.append(goals.ratio(times.get(_GLOO), times.get(_OURS)))
        microseconds[size] = times
        figures = (times.get(_OURS), times.get(_GLOO), ratios[-1])
        table.add_row(format_size(size), *map(format_number, figures))
    mean = statistics.geometric_mean(filter(None, ratios)) if all(ratios) else None
    goal = goals.Goal("commlib's time over Gloo's, geometric mean", goals.ratio(1, mean), 1 / 5)
    text: list[str | Table] = [
        f"Microseconds a psum on two ranks with JAX {version}, {sums} in each call, as the median "
        f"of {results.plan.rounds} rounds. Each library has the better of bound and unbound ranks.",
        table,
        f"Gloo takes {format_number(mean)} times as long, as a geometric mean.",
        goals.table([goal]),
    ]
    document = {
        "host": describe_host(),
        "jax": version,
        "sums": sums,
        "passed": results.passed,
        "microseconds": microseconds,
        "goals": [goal.as_json()],
    }
    return Report(passed=results.passed, text=text, document=document)


if __name__ == "__main__":
    sys.exit(main())
