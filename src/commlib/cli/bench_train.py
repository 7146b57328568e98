"""`commlib bench train`: checks and times training, on one host or between several."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

from commlib.bench.train.network.plan import Plan as NetworkPlan
from commlib.bench.train.plan import BATCHES, Plan
from commlib.cli import bench_shared

# Flag, field of either plan, type and meaning.
_NUMBERS = [
    ("--layers", "layers", int, "layers of the encoder"),
    ("--rounds", "rounds", int, "report the median of this many"),
    ("--steps", "steps", int, "timed steps of each candidate in a round"),
    ("--soak", "soak", int, "steps of a tiny model over which memory must stay flat"),
    ("--seeds", "seeds", int, "trainings of each candidate on the digits"),
    ("--epochs", "epochs", int, "the length of each of those"),
    ("--accuracy", "accuracy", float, "the share of right digits to race to"),
    ("--timeout", "timeout", float, "seconds after which a start, turn or call is given up"),
]


def add_parser(benchmarks: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = benchmarks.add_parser(
        "train",
        help="check and time training with PyTorch",
        description="Measure what commlib, Gloo or NCCL, and Horovod add to a training step. With "
        "-H, compare the compressors and algorithms with PyTorch's, between those hosts.",
    )
    add = parser.add_argument
    add("-n", dest="ranks", type=int, metavar="N", help="ranks (default: 2; with -H, its slots)")
    add("-H", "--hosts", metavar="HOST[:SLOTS],...", help="as for `commlib run`")
    add(
        "--device",
        choices=BATCHES,
        help="cuda takes a GPU for each rank, and NCCL in place of Gloo (default: cpu)",
    )
    bench_shared.add_sharing_option(parser)
    add(
        "--peer",
        action="append",
        default=[],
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
    for flag, name, kind, meaning in _NUMBERS:
        plans = {"": Plan, "with -H, ": NetworkPlan}
        values = [f"{when}{getattr(p, name):g}" for when, p in plans.items() if hasattr(p, name)]
        if getattr(Plan, name, None) == getattr(NetworkPlan, name, None):
            del values[1:]
        add(flag, type=kind, metavar="N", help=f"{meaning} (default: {'; '.join(values)})")
    bench_shared.add_json_option(parser)
    add("--plot", metavar="FILE", help="with -H, draw accuracy against time, as .png, .svg or .pdf")
    parser.set_defaults(handler=functools.partial(_bench, parser))


def _bench(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    # Imported late, as in the functions below, because every other command loads this module.
    from commlib.bench.compare import check_writable
    from commlib.bench.processes import UnavailableError

    try:
        compare, report = _on_one_host(args) if args.hosts is None else _between_hosts(args)
        check_writable([path for path in (args.json, args.plot) if path])
    except (ValueError, OSError) as error:
        parser.error(str(error))

    try:
        results = compare()
    except UnavailableError as error:
        print(f"commlib bench: {error}", file=sys.stderr)
        return 1
    bench_shared.present(args.json, report.to_json(results), lambda: report.print_table(results))
    if args.plot is not None:
        from commlib.bench.train.network import plot

        plot.save(results, args.plot)
    return 0 if results.passed else 1


def _on_one_host(args: argparse.Namespace) -> tuple[Callable[[], Any], Any]:
    from commlib.bench.train import report
    from commlib.bench.train.candidates import PEERS
    from commlib.bench.train.compare import compare

    if args.plot is not None:
        raise ValueError("--plot needs -H")
    given = _given(args, Plan, NetworkPlan, "needs -H")
    given.setdefault("batch", BATCHES[args.device or Plan.device])
    plan = Plan(**given)
    peers = bench_shared.parse_peers(args.peer, PEERS[plan.device])
    return functools.partial(compare, plan, peers), report


def _between_hosts(args: argparse.Namespace) -> tuple[Callable[[], Any], Any]:
    from commlib.bench import plot
    from commlib.bench.train.network import candidates, report
    from commlib.bench.train.network.compare import compare
    from commlib.runtime.hosts import parse_hosts

    if args.peer:
        raise ValueError("--peer does not go with -H, which takes Gloo from this environment")
    given = _given(args, NetworkPlan, Plan, "does not go with -H")
    slots = sum(host.slots for host in parse_hosts(args.hosts))
    plan = NetworkPlan(**{"ranks": slots, **given, "only": tuple(args.only or ())})
    if plan.ranks > slots:
        raise ValueError(f"{plan.ranks} ranks do not fit in the {slots} slots of -H")
    candidates.choose(plan.only)
    if args.plot is not None:
        if args.plot == args.json:
            raise ValueError("--json and --plot each need a place of their own")
        plot.check_path(args.plot)
    return functools.partial(compare, plan), report


def _given(args: argparse.Namespace, plan: type, other: type, problem: str) -> dict[str, Any]:
    """Return the flags for `plan`, and refuse those that only the `other` has."""
    ours, theirs = ({field.name for field in dataclasses.fields(each)} for each in (plan, other))
    given = {name: value for name, value in vars(args).items() if value is not None}
    if stray := sorted((theirs - ours) & given.keys()):
        raise ValueError(f"--{stray[0].replace('_', '-')} {problem}")
    return {name: given[name] for name in ours & given.keys()}
