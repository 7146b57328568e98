"""Allreduce over loopback TCP beside Open MPI, alternating in the same two processes.

On a virtual machine loopback's speed can double between launches, which hides a smaller difference.
"""

import json
import os
import statistics
import subprocess
import sys
from typing import NamedTuple

from benchmarks.network import loopback_rank, ranks
from commlib.bench.candidates import Setting
from commlib.bench.peers import PEERS
from commlib.bench.plan import Plan
from commlib.bench.report import Table
from commlib.bench.sizes import format_size
from commlib.bench.workloads.collectives.workload import Collectives


class _Figure(NamedTuple):
    speedup: float
    ours: float
    theirs: float
    setting: str


def compare(openmpi: str) -> None:
    plan = Plan(transport="tcp")
    peer = PEERS["openmpi"].find(plan, openmpi)
    where = "import sysconfig; print(sysconfig.get_path('platlib'))"
    packages = subprocess.check_output([peer.python, "-c", where], text=True, timeout=60).strip()
    settings = [each for each in peer.settings if each.only in (None, "allreduce")]
    by_setting = [_measure(setting, packages) for setting in settings]
    # At each size, the setting over which commlib gains least.
    figures = [min(at_size) for at_size in zip(*by_setting, strict=True)]

    table = Table("size", "commlib", "Open MPI", "setting", "speed-up")
    for size, (speedup, ours, theirs, setting) in zip(Collectives.sizes, figures, strict=True):
        times = (f"{seconds * 1e6:,.1f}" for seconds in (ours, theirs))
        table.add_row(format_size(size), *times, setting, f"{speedup:.2f}x")
    mean = statistics.geometric_mean(figure.speedup for figure in figures)
    table.add_row("geomean", "", "", "", f"{mean:.2f}x")
    print(f"\nTwo ranks on loopback TCP, microseconds a call; {peer.version}")
    table.show()


def _measure(setting: Setting, packages: str) -> list[_Figure]:
    program = [sys.executable, loopback_rank.__file__, packages, "allreduce", "--transport=tcp"]
    env = {**os.environ, **setting.env, "OMP_NUM_THREADS": "1"}
    options = ["--peer=openmpi", "--buffers=reused", "--json=-"]
    output = ranks.output_of([*setting.launcher, *program, *options], 600, env)
    found = {each["name"]: each["sizes"] for each in json.loads(output)["contenders"]}
    return [
        _Figure(ours["speedup"], ours["seconds"], theirs["seconds"], setting.name)
        for ours, theirs in zip(found["commlib"], found["Open MPI"], strict=True)
    ]
