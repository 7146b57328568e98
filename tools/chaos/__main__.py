"""The command line."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import commlib.communicator  # noqa: F401  (once, before the forks)
from tools import sshd
from tools.chaos import trial
from tools.chaos.ddp.plan import Plan as ShrinkPlan
from tools.chaos.elastic import trial as elastic_trial
from tools.chaos.elastic.plan import Plan as ElasticPlan
from tools.chaos.plan import Plan


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.chaos",
        description="Kill, freeze or cut off a rank of a job in network namespaces, once for each "
        "seed. A seed fixes the hosts, the calls, the victim and the moment, not the scheduler. "
        "Then do the like to elastic jobs on this host, which ranks also join and leave, and "
        "to jobs of PyTorch's DDP.",
    )
    parser.add_argument("seeds", type=int, nargs="*", metavar="SEED", help="replay only these")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--elastic", action="store_true", help="only elastic jobs of NumPy arrays")
    only.add_argument("--shrink", action="store_true", help="only DDP jobs that call shrink")
    only.add_argument("--elastic-ddp", action="store_true", help="only DDP in the elastic API")
    only.add_argument("--fixed", action="store_true", help="only jobs that must end, as for SEEDs")
    parser.add_argument(
        "--runs", type=_positive, help="seeds of each kind (default: 200, 100, 50 and 25)"
    )
    parser.add_argument("--first", type=int, default=0, help="the first of them (default: 0)")
    parser.add_argument("--repeat", type=_positive, default=1, help="runs of each (default: 1)")
    parser.add_argument("--jobs", type=_positive, default=4, help="runs at once (default: 4)")
    arguments = parser.parse_args()

    def seeds(usual: int) -> list[int]:
        last = arguments.first + (arguments.runs or usual)
        chosen = arguments.seeds or range(arguments.first, last)
        return [seed for seed in chosen for _ in range(arguments.repeat)]

    is_chosen = arguments.elastic or arguments.shrink or arguments.elastic_ddp
    runs_all = not (is_chosen or arguments.fixed or arguments.seeds)
    passed = True
    if not is_chosen:
        if problem := sshd.problem():
            parser.error(f"{problem}; the other kinds of run do not")
        plans = list(map(Plan.of, seeds(200)))
        summary = (
            f"{_tally(p.fault for p in plans)}; {sum(p.in_init for p in plans)} in init, "
            f"{sum(p.launched for p in plans)} launched"
        )
        passed &= _run_all(trial.run, plans, arguments.jobs, summary, "")
    if arguments.elastic or runs_all:
        elastic = list(map(ElasticPlan.of, seeds(100)))
        passed &= _run_elastic(elastic, arguments.jobs, "--elastic ")
    if arguments.shrink or runs_all:
        shrinking = list(map(ShrinkPlan.of, seeds(50)))
        faults = (fault for plan in shrinking for fault in plan.faults)
        summary = _tally("freeze" if fault.freezes else "kill" for fault in faults)
        passed &= _run_all(_run_shrinking, shrinking, arguments.jobs, summary, "--shrink ")
    if arguments.elastic_ddp or runs_all:
        elastic = list(map(ElasticPlan.with_ddp, seeds(25)))
        passed &= _run_elastic(elastic, arguments.jobs, "--elastic-ddp ")
    return 0 if passed else 1


def _run_elastic(plans: Sequence[ElasticPlan], jobs: int, flags: str) -> bool:
    summary = _tally(incident.kind for plan in plans for incident in plan.incidents)
    return _run_all(elastic_trial.run, plans, jobs, summary, flags)


def _run_shrinking(plan: ShrinkPlan) -> list[str]:
    from tools.chaos.ddp import trial  # only here, since it imports PyTorch

    return trial.run(plan)


def _run_all(
    run: Callable[[Any], list[str]], plans: Sequence[Any], jobs: int, summary: str, flags: str
) -> bool:
    started, failed = time.monotonic(), []
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        for plan, problems in zip(plans, pool.map(run, plans), strict=True):
            print("FAILED" if problems else "ok    ", plan, flush=True)
            for line in problems:
                print("   ", line, flush=True)
            failed += [plan.seed] * bool(problems)
    print(
        f"{len(plans) - len(failed)} of {len(plans)} runs passed in "
        f"{time.monotonic() - started:.0f} s ({summary})"
    )
    if failed:
        print(f"replay: python -m tools.chaos {flags}{' '.join(map(str, dict.fromkeys(failed)))}")
    return not failed


def _tally(kinds: Iterable[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in Counter(kinds).items())


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
