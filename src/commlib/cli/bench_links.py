"""`commlib bench links`: times every pair of hosts, and names a slow link or host."""

import argparse

from commlib.bench import runner
from commlib.bench.plan import Plan
from commlib.bench.report import Outputs
from commlib.bench.sizes import parse_size
from commlib.bench.workloads.links.workload import Links
from commlib.cli import bench_shared


def add_parser(benchmarks: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = benchmarks.add_parser(
        "links",
        help="time every pair of hosts, and name a slow link or host",
        description="Time both directions between every two hosts, and name what is slow.",
    )
    add = parser.add_argument
    add("--size", default="16MiB", help="the largest message (default: %(default)s)")
    bench_shared.add_device_option(parser)
    add(
        "--factor",
        type=float,
        default=Links.factor,
        help="a link is slow with this many times less bandwidth than the usual one, or twice "
        "this many times its latency (default: %(default)g)",
    )
    add(
        "--min-gbit",
        type=float,
        default=Links.min_gbit,
        metavar="RATE",
        help="a link under this many Gbit/s is slow too",
    )
    rounds = "time a link that seems slow alone, up to this many times"
    bench_shared.add_plan_options(parser, Plan(rounds=3, seconds=0.2), rounds)
    bench_shared.add_output_options(parser)
    bench_shared.set_handler(parser, _links)


def _links(args: argparse.Namespace) -> bool:
    workload = Links(parse_size(args.size), args.factor, args.min_gbit)
    plan = bench_shared.plan_from(args, device=args.device)
    return runner.run(plan, workload, {}, Outputs(args.json, args.csv))
