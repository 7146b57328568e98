"""`commlib bench tune`: measures a cluster's thresholds, and writes a file that `init` reads."""

import argparse
import os
import shlex

from commlib.bench.plan import Plan
from commlib.cli import bench_plan


def add_parser(benchmarks: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = benchmarks.add_parser(
        "tune",
        help="measure the thresholds between algorithms, for COMMLIB_TUNING",
        description="Measure which thresholds between algorithms suit these hosts. Use the ranks "
        "and the transport of the job that is to have them.",
    )
    parser.add_argument(
        "-o",
        "--output",
        default="commlib-tuning.json",
        metavar="FILE",
        help="(default: %(default)s)",
    )
    bench_plan.add_options(parser, _tune, Plan(rounds=7, timeout=120))


def _tune(args: argparse.Namespace) -> int:
    # Imported late, because every other command loads this module.
    from commlib import __version__
    from commlib.bench import report, tune, ucx
    from commlib.bench.compare import check_writable
    from commlib.bench.sizes import format_size
    from commlib.communicator import tuning
    from commlib.launch import Ssh, run
    from commlib.rendezvous import is_one_of_several

    plan = bench_plan.plan_from(args)
    if args.output == "-" or (os.path.exists(args.output) and not os.path.isfile(args.output)):
        raise ValueError(f"the output must be an ordinary file, not {args.output!r}")
    if is_one_of_several():
        ucx.restrict_this_process(plan)
        outcome = tune.search(plan, lambda: check_writable([args.output]))
        if not outcome.is_first:
            return 0
    else:
        if plan.ranks < 2:
            raise ValueError("tuning needs at least two ranks")
        check_writable([args.output])
        outcome, *_ = run(
            tune.search,
            plan.ranks,
            args=[plan],
            env=ucx.variables(plan),
            hosts=[(host.name, host.slots) for host in plan.hosts] or None,
            ssh=Ssh(command=args.ssh_command),
        )

    table = report.new_table("threshold", "best value", "gain", "")
    for each in outcome.findings:
        diagnosis = "kept" if each.is_kept else "the default stays"
        value = "never" if each.value == tune.NEVER else format_size(each.value)
        table.add_row(each.name, value, f"{each.gain:.2f}x", diagnosis)
    report.show(table)
    about = {name: getattr(outcome, name) for name in ("ranks", "hosts", "transport")}
    tuning.write(args.output, outcome.thresholds, about | {"commlib": __version__})
    if not outcome.thresholds:
        print("The defaults suit these hosts, so the file changes nothing.")
    print(f"To use it: export COMMLIB_TUNING={shlex.quote(os.path.abspath(args.output))}")
    return 0
