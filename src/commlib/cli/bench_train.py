"""`commlib bench train`: checks and times training, on one host or between several."""

import argparse
import dataclasses
import sys
from typing import Any

from commlib.bench import runner
from commlib.bench.report import Outputs
from commlib.bench.workloads.slow_network.workload import SlowNetwork
from commlib.bench.workloads.training.candidates import peers
from commlib.bench.workloads.training.workload import BATCHES, Training
from commlib.cli import bench_shared

# The options on one host, and those with hosts, with their defaults.
_ONE_HOST = dataclasses.asdict(Training()) | {"rounds": 15, "timeout": 120.0}
_ONE_HOST |= {"device": "cpu", "share_gpus": False, "peer": ()}
_HOSTS = dataclasses.asdict(SlowNetwork()) | {"rounds": 5, "timeout": 120.0, "plot": None}

_NUMBERS = [
    ("layers", int, "layers of the encoder"),
    ("rounds", int, "report the median of this many"),
    ("steps", int, "timed steps of each candidate in a round"),
    ("soak", int, "steps of a tiny model over which the growth of memory is measured"),
    ("seeds", int, "trainings of each candidate on the digits"),
    ("epochs", int, "the length of each of those"),
    ("accuracy", float, "report the time to get this share of the digits right"),
    ("timeout", float, "seconds after which a start, a measurement or a call is given up"),
]


def add_parser(benchmarks: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = benchmarks.add_parser(
        "train",
        help="check and time training with PyTorch",
        description="Measure what commlib, Gloo or NCCL, and Horovod add to a training step. With "
        "-H, compare the compressors and algorithms with PyTorch's, between those hosts.",
    )
    bench_shared.add_rank_options(parser)
    add = parser.add_argument
    add(
        "--device",
        choices=BATCHES,
        help="cuda takes a GPU for each rank, and NCCL in place of Gloo (default: cpu)",
    )
    bench_shared.add_sharing_option(parser)
    add(
        "--peer",
        action="append",
        metavar="NAME=ENV",
        help="take horovod, gloo or nccl from ENV, which is another environment's folder or "
        "Python; may be repeated (default: look for each in this one)",
    )
    add(
        "--only",
        action="append",
        metavar="TEXT",
        help="with -H, run the candidates with this in their name; may be repeated",
    )
    defaults = ", ".join(f"{batch} on {device}" for device, batch in BATCHES.items())
    add("--batch", type=int, metavar="N", help=f"sequences for each rank (default: {defaults})")
    for name, kind, meaning in _NUMBERS:
        values = [f"{_ONE_HOST[name]:g}"] if name in _ONE_HOST else []
        if name in _HOSTS and _HOSTS[name] != _ONE_HOST.get(name):
            values.append(f"with -H, {_HOSTS[name]:g}")
        add(f"--{name}", type=kind, metavar="N", help=f"{meaning} (default: {'; '.join(values)})")
    bench_shared.add_output_options(parser, with_csv=False)
    add("--plot", metavar="FILE", help="with -H, draw accuracy against time, as .png, .svg or .pdf")
    bench_shared.set_handler(parser, _train)


def _train(args: argparse.Namespace) -> bool:
    plan = bench_shared.ranks_from(args)
    options = _options(args, with_hosts=bool(plan.hosts))
    of_plan = {name: options.pop(name) for name in options.keys() & dataclasses.asdict(plan)}
    plan = dataclasses.replace(plan, **of_plan, start_timeout=of_plan["timeout"])
    outputs = Outputs(args.json, plot=options.pop("plot", None))
    if plan.hosts:
        options["only"] = tuple(options["only"])
        return runner.run(plan, SlowNetwork(**options), {}, outputs)

    known = peers(plan.device, options["layers"])
    given = bench_shared.parse_peers(options.pop("peer"), known)
    locations = {peer: given.get(key, sys.executable) for key, peer in known.items()}
    if args.batch is None:
        options["batch"] = BATCHES[plan.device]
    return runner.run(plan, Training(**options), locations, outputs)


def _options(args: argparse.Namespace, with_hosts: bool) -> dict[str, Any]:
    """Return the options that apply, and refuse any other that was given."""
    defaults, others = (_HOSTS, _ONE_HOST) if with_hosts else (_ONE_HOST, _HOSTS)
    given = {name: value for name, value in vars(args).items() if value is not None}
    if stray := sorted((others.keys() - defaults.keys()) & given.keys()):
        problem = "does not go with -H" if with_hosts else "needs -H"
        raise ValueError(f"--{stray[0].replace('_', '-')} {problem}")
    return {name: given.get(name, default) for name, default in defaults.items()}
