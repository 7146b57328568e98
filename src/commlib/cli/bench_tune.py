"""`commlib bench tune`: measures a cluster's thresholds, and writes a file that `init` reads."""

import argparse
import os

from commlib.bench import runner
from commlib.bench.plan import Plan
from commlib.bench.report import Outputs
from commlib.bench.workloads.tune import Tune
from commlib.cli import bench_shared


def add_parser(benchmarks: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = benchmarks.add_parser(
        "tune",
        help="measure the thresholds between algorithms, for COMMLIB_TUNING",
        description="Measure which thresholds between algorithms suit these hosts. Use the ranks "
        "and the transport of the job that is to have them.",
    )
    parser.add_argument(
        "-o", "--output", default=Tune.output, metavar="FILE", help="(default: %(default)s)"
    )
    bench_shared.add_plan_options(parser, Plan(rounds=7, timeout=120))
    bench_shared.set_handler(parser, _tune)


def _tune(args: argparse.Namespace) -> bool:
    os.environ.pop("COMMLIB_TUNING", None)  # It may name a damaged file, or the one to be written.
    return runner.run(bench_shared.plan_from(args), Tune(args.output), {}, Outputs())
