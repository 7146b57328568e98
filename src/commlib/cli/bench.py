"""`commlib bench`: checks and times collectives, messages and training, beside other libraries."""

import argparse
import sys

from commlib.bench.plan import DTYPES, Plan
from commlib.bench.sizes import format_size, parse_sizes
from commlib.bench.worker.benchmarks import BENCHMARKS, GROUPS, Benchmark
from commlib.cli import bench_links, bench_plan, bench_shared, bench_train, bench_tune

# As `Communicator` spells it.
_ALIASES = {"reduce_scatter": "reducescatter"}


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "bench",
        help="check and time collectives, messages, links or training",
        description="Check and time commlib, beside other libraries.",
    )
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    summaries = {name: benchmark.summary for name, benchmark in BENCHMARKS.items()}
    summaries |= {name: ", ".join(b.name for b in group) for name, group in GROUPS.items()}
    for name, summary in summaries.items():
        child = benchmarks.add_parser(
            name,
            aliases=[alias for alias in _ALIASES if _ALIASES[alias] == name],
            help=summary,
            description=f"Check and time: {summary}.",
        )
        child.set_defaults(benchmark=name)
        _add_options(child)
    bench_links.add_parser(benchmarks)
    bench_tune.add_parser(benchmarks)
    bench_train.add_parser(benchmarks)


def _add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("others", nargs="*", metavar="BENCHMARK", help="more benchmarks for the same run")
    add(
        "--sizes",
        default=",".join(format_size(size).replace(" ", "") for size in Plan.sizes),
        help="message sizes, and ranges as MIN:MAX or MIN:MAX:FACTOR (default: %(default)s)",
    )
    add("--dtype", choices=DTYPES, default=Plan.dtype, help="(default: %(default)s)")
    bench_plan.add_device_option(parser)
    bench_shared.add_sharing_option(parser)
    add(
        "--host-time",
        action="store_true",
        help="stop the clock when a call returns, and not when the device has finished it",
    )
    add(
        "--peer",
        action="append",
        default=[],
        metavar="NAME[=ENV]",
        help="also time openmpi, mpich, mpi, horovod, gloo, nccl, xccl, hccl or torch:BACKEND, "
        "from this environment or from ENV, which is another one's folder or Python; may be "
        "repeated",
    )
    for flag, kind in [("--warmup", "untimed"), ("--iterations", "timed")]:
        add(flag, type=int, metavar="N", help=f"{kind} calls in a turn (default: fit --seconds)")
    bench_plan.add_options(parser, _bench, Plan())
    add("--details", action="store_true", help="print every figure of the peers too")
    bench_plan.add_output_options(parser)
    add("--plot", metavar="FILE", help="draw the libraries side by side, as .png, .svg or .pdf")


def _chosen(names: list[str]) -> list[Benchmark]:
    known = {name: (benchmark,) for name, benchmark in BENCHMARKS.items()} | GROUPS
    names = [_ALIASES.get(name, name) for name in names]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"unknown benchmark {unknown[0]!r}: choose from {', '.join(known)}")
    return list(dict.fromkeys(benchmark for name in names for benchmark in known[name]))


def _bench(args: argparse.Namespace) -> int:
    # Imported late, because every other command loads this module.
    from commlib.bench import export, plot, report
    from commlib.bench.compare import compare, open_harness
    from commlib.bench.peers import PEERS

    benchmarks = _chosen([args.benchmark, *args.others])
    names = ("dtype", "device", "warmup", "iterations", "host_time")
    own = {name: getattr(args, name) for name in names} | {"share_gpus": bool(args.share_gpus)}
    plan = bench_plan.plan_from(args, sizes=parse_sizes(args.sizes), **own)
    peers = bench_shared.parse_peers(args.peer, [*PEERS, "torch:BACKEND"])
    outputs = bench_plan.distinct(args.json, args.csv, args.plot)
    if args.plot is not None:
        plot.check_path(args.plot)

    with open_harness(plan, peers, outputs) as harness:
        suite = compare(harness, benchmarks)
    if not harness.reports:
        return 0  # A launcher would end rank 0 at the first failure, before it has reported.
    if "-" in outputs:
        for note in dict.fromkeys(note for results in suite for note in results.notes):
            print(note, file=sys.stderr)
    else:
        report.print_tables(suite, args.details)
    bench_plan.write(args.json, export.to_json(suite))
    bench_plan.write(args.csv, export.to_csv(suite))
    if args.plot is not None:
        plot.save(suite, args.plot)
    return 0 if all(results.passed for results in suite) else 1
