"""`commlib bench generate`: checks and times tensor-parallel generation."""

import argparse
import dataclasses

from commlib.bench import runner
from commlib.bench.plan import Plan
from commlib.bench.report import Outputs
from commlib.bench.workloads.generation.workload import Generation
from commlib.cli import bench_shared

_DEFAULTS = dataclasses.asdict(Generation()) | {"rounds": 9, "timeout": 120.0}

_NUMBERS = {
    "layers": "layers of the model",
    "width": "its hidden size, a multiple of 128 for each rank",
    "batch": "sequences that are generated at once",
    "prompt": "tokens in the prompt of each",
    "tokens": "timed tokens of each in a round",
    "rounds": "report the median of this many",
    "timeout": "seconds after which a start or a measurement is given up",
}


def add_parser(benchmarks: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = benchmarks.add_parser(
        "generate",
        help="check and time tensor-parallel generation with PyTorch",
        description="Measure the tokens a second of a small Llama that is split between ranks on "
        "this host's CPUs, on commlib and on Gloo, and in one process.",
    )
    add = parser.add_argument
    add("-n", dest="ranks", type=int, default=Plan.ranks, metavar="N", help="ranks (default: 2)")
    for name, meaning in _NUMBERS.items():
        default = _DEFAULTS[name]
        text = f"{meaning} (default: {default:g})"
        add(f"--{name}", type=type(default), default=default, metavar="N", help=text)
    bench_shared.add_output_options(parser, with_csv=False)
    bench_shared.set_handler(parser, _generate)


def _generate(args: argparse.Namespace) -> bool:
    workload = Generation(args.layers, args.width, args.batch, args.prompt, args.tokens)
    plan = Plan(args.ranks, rounds=args.rounds, timeout=args.timeout, start_timeout=args.timeout)
    return runner.run(plan, workload, {}, Outputs(args.json))
