"""`python -m benchmarks.network`, which `make bench-network` runs."""

import argparse
import sys

from benchmarks.network import encryption, links, loopback, scale, servers
from commlib.bench.sizes import parse_size
from tools import cluster

_PARTS = ("loopback", "ring", "rails", "encryption", "scale", "servers")
# The hosts, the ranks on each, and the speeds of their links in Mbit/s.
_LAYOUTS = {"ring": (4, 1, [500.0, 2000.0]), "rails": (2, 2, [500.0])}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.network")
    add = parser.add_argument
    add("--part", action="append", choices=_PARTS, help="may be repeated (default: all)")
    add("--gloo", default=sys.executable, help="an environment that has PyTorch")
    add("--openmpi", default=sys.executable, help="one that has Open MPI and mpi4py")
    add("--megabits", type=float, help="of each link (default: 500; ring also 2000; servers 200)")
    add("--spare", type=int, default=4, help="hosts for servers (default: %(default)s)")
    add("--beside", action="store_true", help="put servers on the workers' hosts too")
    add("--sizes", default="8B,128KiB,4MiB,32MiB", help="(default: %(default)s)")
    add("--rounds", type=int, default=3, help="(default: %(default)s)")
    args = parser.parse_args()
    try:
        sizes = sorted({parse_size(text) for text in args.sizes.split(",")})
    except ValueError as error:
        parser.error(str(error))
    if problem := cluster.problem():
        parser.error(problem)

    passed = True
    for part in args.part or _PARTS:
        if part in _LAYOUTS:
            hosts, on_each, speeds = _LAYOUTS[part]
            for megabits in [args.megabits] if args.megabits else speeds:
                passed &= links.compare(hosts, on_each, megabits, sizes, args.rounds, args.gloo)
        elif part == "encryption":
            encryption.compare()
        elif part == "loopback":
            loopback.compare(args.openmpi)
        elif part == "servers":
            servers.compare(
                4, args.spare, args.beside, args.megabits or 200, 38_000_000, args.rounds
            )
        else:
            scale.measure([2, 4, 8, 16], ranks_on_each=4)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
