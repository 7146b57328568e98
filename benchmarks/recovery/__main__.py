"""`python -m benchmarks.recovery`, which `make bench-recovery` runs."""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

_RANK = str(Path(__file__).with_name("rank.py"))
_SECONDS = 300
# How many times shorter than torchrun's best each must be.
_TARGETS = {"DDP with shrink": 10, "elastic API, DDP": 5, "elastic API, DistributedOptimizer": 5}


def _commands(ranks: int) -> dict[str, list[str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ours = [sys.executable, "-m", "commlib", "run", "-n", str(ranks), "--min-np", str(ranks - 1)]
    # A static rendezvous has no waits of its own, and the agent looks ten times as often as usual.
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    torchrun += ["--max-restarts=1", "--monitor-interval=0.01"]
    # Forks of the agent have PyTorch imported already.
    forking = ["--start-method=fork", "--run-path"]
    return {
        "DDP with shrink": [*ours, sys.executable, _RANK, "shrink"],
        "elastic API, DDP": [*ours, sys.executable, _RANK, "elastic-ddp"],
        "elastic API, DistributedOptimizer": [*ours, sys.executable, _RANK, "elastic"],
        "torchrun": [*torchrun, _RANK, "gloo"],
        "torchrun, forking": [*torchrun, *forking, _RANK, "gloo"],
    }


def _measure(command: list[str], width: int) -> float:
    """Return the seconds from the kill until every rank has finished the step that it broke."""
    with tempfile.TemporaryDirectory(prefix="commlib-recovery-") as name:
        variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with subprocess.Popen(
            [*command, name, str(width)],
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as job:
            try:
                output, _ = job.communicate(timeout=_SECONDS)
            finally:
                job.terminate()  # on which either launcher ends its ranks
        if job.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{output}")
        stepped = max(float(file.read_text()) for file in Path(name).glob("stepped*"))
        return stepped - float(Path(name, "killed").read_text())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery")
    add = parser.add_argument
    add("--ranks", type=int, default=3, help="before the kill (default: %(default)s)")
    add("--width", type=int, default=1024, help="of the four layers (default: %(default)s)")
    add("--rounds", type=int, default=3, help="(default: %(default)s)")
    args = parser.parse_args()
    if args.ranks < 2 or args.width < 1 or args.rounds < 1:
        parser.error("it takes two or more ranks, and a positive width and number of rounds")

    times: dict[str, list[float]] = {}
    for _ in range(args.rounds):
        for name, command in _commands(args.ranks).items():
            times.setdefault(name, []).append(_measure(command, args.width))
    parameters = 4 * args.width * (args.width + 1)
    print(f"from a kill to the next finished step: {args.ranks} ranks, {parameters:,} parameters")
    medians = {name: statistics.median(each) for name, each in times.items()}
    best = min(seconds for name, seconds in medians.items() if name not in _TARGETS)
    for name, each in times.items():
        line = f"{name:34}{medians[name]:8.3f} s   ({min(each):.3f} to {max(each):.3f})"
        if name in _TARGETS:
            gain = best / medians[name]
            line += f"   {gain:.1f}x shorter than torchrun's best (target: {_TARGETS[name]}x)"
        print(line)
    return 0 if all(best / medians[name] >= target for name, target in _TARGETS.items()) else 1


if __name__ == "__main__":
    sys.exit(main())
