"""The command line."""

import argparse
import functools
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from tools.gpu_tests import build
from tools.gpu_tests.results import summary
from tools.gpu_tests.runner import ROOT, Runner
from tools.gpu_tests.stages import STAGES


def main(words: Sequence[str]) -> int:
    stages = {stage.name: stage for stage in STAGES}
    parser = argparse.ArgumentParser(
        prog="scripts/test-gpu",
        description="Build commlib with what is installed, and test it on this host's GPUs.",
        epilog="Arguments after -- go to pytest. Logs go to $OUT, or else to the folder.",
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"{', '.join(stages)} (default: all)")
    add("--folder", type=Path, default=ROOT / "build/gpu", help="for builds (default: build/gpu)")
    split = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:split])
    if unknown := [name for name in args.stages if name not in stages]:
        parser.error(f"unknown stage {unknown[0]!r}: choose from {', '.join(stages)}")
    logs = Path(os.environ.get("OUT") or args.folder).resolve()
    try:
        logs.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {logs}: {error.strerror}")

    runner = Runner(build.folder_in(args.folder.resolve()), logs, words[split + 1 :])
    results = []
    for name in dict.fromkeys(args.stages or stages):
        with (logs / f"{name}.log").open("w") as log:
            write = functools.partial(_write, log)
            write(f"\n==== {name} ====\n")
            results.append(runner.run(stages[name], write))
            write(f"\n{summary(results[-1:])}")
    if len(results) > 1:
        print(f"\n==== all stages ====\n{summary(results)}", end="")
    return int(any(result.failure for result in results))


def _write(log: TextIO, text: str) -> None:
    for file in (sys.stdout, log):
        print(text, end="", file=file, flush=True)


if __name__ == "__main__":
    # As an exception, a signal also ends the command that is running.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
