"""`commlib bench train`, and the goals for its figures. `make bench-train` runs this."""

import argparse
import sys

from benchmarks import goals


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.training",
        epilog="Other flags go to `commlib bench train`.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", metavar="FILE", help="keep the figures in FILE")
    args, flags = parser.parse_known_args()
    bench = [sys.executable, "-m", "commlib", "bench", "train", *flags]
    return goals.run(bench, args.json, goals.on_one_host)


if __name__ == "__main__":
    sys.exit(main())
