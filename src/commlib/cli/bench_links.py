"""`commlib bench links`: times every pair of hosts, and names a slow link or host."""

import argparse
import sys

from commlib.bench.links.diagnosis import Criteria
from commlib.bench.plan import Plan
from commlib.bench.sizes import parse_size
from commlib.cli import bench_plan


def add_parser(benchmarks: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = benchmarks.add_parser(
        "links",
        help="time every pair of hosts, and name a slow link or host",
        description="Time both directions between every two hosts, and name what is slow.",
    )
    add = parser.add_argument
    add("--size", default="16MiB", help="the largest message (default: %(default)s)")
    bench_plan.add_device_option(parser)
    add(
        "--factor",
        type=float,
        default=Criteria.factor,
        help="a link is slow with this many times less bandwidth than the usual one, or twice "
        "this many times its latency (default: %(default)g)",
    )
    add(
        "--min-gbit",
        type=float,
        default=Criteria.least,
        metavar="RATE",
        help="a link under this many Gbit/s is slow too",
    )
    rounds = "time a link that seems slow alone, up to this many times"
    bench_plan.add_options(parser, _links, Plan(rounds=3, seconds=0.2), rounds)
    bench_plan.add_output_options(parser)


def _links(args: argparse.Namespace) -> int:
    # Imported late, because every other command loads this module.
    from commlib.bench.compare import open_harness, progress_of
    from commlib.bench.links import report
    from commlib.bench.links.survey import survey

    criteria = Criteria(args.factor, args.min_gbit * report.GIGABIT)
    plan = bench_plan.plan_from(args, sizes=(parse_size(args.size),), device=args.device)
    outputs = bench_plan.distinct(args.json, args.csv)
    with open_harness(plan, {}, outputs) as harness, progress_of(harness) as progress:
        found = survey(harness, criteria, progress)
    if not harness.reports:
        return 0
    if "-" in outputs:
        print(*report.findings(found), sep="\n", file=sys.stderr)
    else:
        report.print_tables(found)
    bench_plan.write(args.json, report.to_json(found))
    bench_plan.write(args.csv, report.to_csv(found))
    return 0 if found.passed else 1
