"""`commlib bench`: checks and times collectives, messages and models, beside other libraries."""

import argparse

from commlib.bench import runner
from commlib.bench.peers import PEERS, peer
from commlib.bench.plan import Plan
from commlib.bench.report import Outputs
from commlib.bench.sizes import format_size, parse_sizes
from commlib.bench.worker.collectives.benchmarks import (
    BENCHMARKS,
    BUFFERS,
    GROUPS,
    REUSED,
    REWRITTEN,
)
from commlib.bench.workloads.collectives.results import DTYPES
from commlib.bench.workloads.collectives.workload import Collectives
from commlib.cli import bench_generate, bench_links, bench_shared, bench_train, bench_tune

# As `Communicator` spells it.
_ALIASES = {"reduce_scatter": "reducescatter"}


def add_parser(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "bench",
        help="check and time collectives, messages, links, training or generation",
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
    bench_generate.add_parser(benchmarks)


def _add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("others", nargs="*", metavar="BENCHMARK", help="more benchmarks for the same run")
    add(
        "--sizes",
        default=",".join(format_size(size).replace(" ", "") for size in Collectives.sizes),
        help="message sizes, and ranges as MIN:MAX or MIN:MAX:FACTOR (default: %(default)s)",
    )
    add("--dtype", choices=DTYPES, default=Collectives.dtype, help="(default: %(default)s)")
    ways = "; ".join(f"{name}: {meaning}" for name, meaning in BUFFERS.items())
    add(
        "--buffers",
        metavar="WAY,...",
        help=f"how the buffers are treated, with a table for each way. {ways} "
        f"(default: {REUSED},{REWRITTEN} on the CPU, and {REUSED} on other devices)",
    )
    add("--tensors", action="store_true", help="also time commlib on PyTorch's CPU tensors")
    bench_shared.add_device_option(parser)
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
        help=f"also time {', '.join(PEERS)} or torch:BACKEND, from this environment or from ENV, "
        "which is another one's folder or Python; may be repeated",
    )
    for flag, kind in [("--warmup", "untimed"), ("--iterations", "timed")]:
        meaning = f"{kind} calls in one measurement (default: fit --seconds)"
        add(flag, type=int, metavar="N", help=meaning)
    bench_shared.add_plan_options(parser, Plan())
    bench_shared.set_handler(parser, _bench)
    add("--details", action="store_true", help="print every figure of the peers too")
    bench_shared.add_output_options(parser)
    add("--plot", metavar="FILE", help="draw the libraries side by side, as .png, .svg or .pdf")


def _chosen(names: list[str]) -> tuple[str, ...]:
    known = {name: (benchmark,) for name, benchmark in BENCHMARKS.items()} | GROUPS
    names = [_ALIASES.get(name, name) for name in names]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"unknown benchmark {unknown[0]!r}: choose from {', '.join(known)}")
    return tuple(dict.fromkeys(benchmark.name for name in names for benchmark in known[name]))


def _buffers(args: argparse.Namespace) -> tuple[str, ...]:
    if args.buffers is None:
        return (REUSED, REWRITTEN) if args.device == "cpu" else (REUSED,)
    return tuple(dict.fromkeys(args.buffers.split(",")))


def _bench(args: argparse.Namespace) -> bool:
    names = ("dtype", "warmup", "iterations", "host_time", "details", "tensors")
    workload = Collectives(
        _chosen([args.benchmark, *args.others]),
        parse_sizes(args.sizes),
        buffers=_buffers(args),
        **{name: getattr(args, name) for name in names},
    )
    plan = bench_shared.plan_from(args, device=args.device, share_gpus=bool(args.share_gpus))
    given = bench_shared.parse_peers(args.peer, [*PEERS, "torch:BACKEND"])
    peers = {peer(key): location for key, location in given.items()}
    return runner.run(plan, workload, peers, Outputs(args.json, args.csv, args.plot))
