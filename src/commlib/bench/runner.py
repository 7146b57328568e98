"""Runs a workload, from finding its candidates to presenting its report."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from commlib.bench import in_job, progress
from commlib.bench.candidates import UnavailableError
from commlib.bench.harness import Harness, Workload
from commlib.bench.peers import Peer
from commlib.bench.plan import Plan
from commlib.bench.report import Outputs
from commlib.rendezvous import is_one_of_several


def run(plan: Plan, workload: Workload[Any], peers: Mapping[Peer, str], outputs: Outputs) -> bool:
    """Return whether the run passed. `peers` gives the environment of each."""
    workload.check(plan)
    with _open_harness(plan, workload, peers, outputs) as harness:
        if not harness.reports:
            workload.measure(harness, progress.hidden)
            return True  # A launcher would end rank 0 at the first failure, before it has reported.
        for line in harness.missing:
            print(line, file=sys.stderr)
        with progress.shown() as shown:
            results = workload.measure(harness, shown)
    report = workload.report(results)
    report.write(outputs)
    return report.passed


@contextlib.contextmanager
def _open_harness(
    plan: Plan, workload: Workload[Any], peers: Mapping[Peer, str], outputs: Outputs
) -> Iterator[Harness]:
    if workload.runs_in_job and is_one_of_several():
        with _stdout_to_stderr(), in_job.open_harness(plan, workload, peers) as harness:
            if harness.reports:
                outputs.check_writable()
            yield harness
        return
    outputs.check_writable()
    candidates, missing = workload.candidates(plan), []
    for peer, location in peers.items():
        try:
            candidates.append(peer.find(plan, location))
        except UnavailableError as error:
            missing.append(f"{peer.name} is missing: {error}")
    with Harness(plan, candidates, missing) as harness:
        yield harness


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep the lines that a library in this process prints, as Gloo does, out of the report."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
