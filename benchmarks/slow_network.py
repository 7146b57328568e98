"""`commlib bench train` on four hosts in namespaces, whose links are slow, and its goals."""

import argparse
import os
import sys

from benchmarks import goals
from tools import cluster, sshd

_HOSTS = 4


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.slow_network",
        epilog="Other flags go to `commlib bench train`.",
        allow_abbrev=False,
    )
    parser.add_argument("--megabits", type=float, default=200, help="(default: %(default)s)")
    parser.add_argument("--json", metavar="FILE", help="keep the figures in FILE")
    args, flags = parser.parse_known_args()
    if not args.megabits > 0:
        parser.error(f"--megabits must be positive, not {args.megabits}")
    if problem := cluster.problem() or sshd.problem():
        parser.error(problem)

    print(f"Each link carries {args.megabits:g} Mbit/s.", file=sys.stderr)
    with (
        cluster.Cluster(_HOSTS, megabits=args.megabits) as network,
        sshd.Servers(network.hosts) as servers,
    ):
        names = ",".join(host.name for host in network.hosts)
        bench = [sys.executable, "-m", "commlib", "bench", "train", "-H", names, *flags]
        env = {**os.environ, "COMMLIB_SSH_COMMAND": servers.command}
        return goals.run(network.hosts[0].command(*bench), args.json, goals.between_hosts, env)


if __name__ == "__main__":
    sys.exit(main())
