"""`python -m benchmarks.compression`, which `make bench-compression` runs."""

import argparse
import os
import subprocess
import sys

from benchmarks.compression import links
from commlib.bench.mpi_settings import KEEP_FREED_MEMORY
from tools import cluster

_PARTS = ("codecs", "accuracy", "links")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compression")
    add = parser.add_argument
    add("--part", action="append", choices=_PARTS, help="may be repeated (default: all)")
    add("--megabits", type=float, default=200, help="of each link (default: %(default)s)")
    args = parser.parse_args()
    parts = args.part or _PARTS
    if "links" in parts and (problem := cluster.problem()):
        parser.error(problem)

    status = 0
    if "codecs" in parts:
        # Or NumPy's time would be mostly that of the page faults in its temporaries.
        env = {**os.environ, **KEEP_FREED_MEMORY}
        status |= subprocess.call([sys.executable, "-m", f"{__package__}.codecs"], env=env)
    if "accuracy" in parts:
        print("Accuracy on held-out digits, on four ranks: the mean of five seeds", flush=True)
        launcher = [sys.executable, "-m", "commlib", "run", "-n", "4"]
        status |= subprocess.call([*launcher, sys.executable, "-m", f"{__package__}.accuracy"])
    if "links" in parts:
        links.measure(args.megabits)
    return 1 if status else 0


if __name__ == "__main__":
    sys.exit(main())
