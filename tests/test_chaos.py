"""A few runs of `make chaos`, and that its checks can fail."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from tools import sshd
from tools.chaos.checks import LAUNCHER, Ending, Observed, problems_in
from tools.chaos.elastic import checks as elastic_checks
from tools.chaos.elastic.plan import Plan as ElasticPlan
from tools.chaos.elastic.rank import digest, gradient
from tools.chaos.plan import Plan

FREEZE = dataclasses.replace(
    Plan.of(0), hosts=(0, 1), fault="freeze", victim=1, in_init=False, launched=False
)
RIGHT = Ending(True, "PeerLostError", [1], "")


def test_three_seeds():
    if problem := sshd.problem():
        pytest.skip(problem)
    # In none does init's own timeout, which a slow machine could reach, come into play.
    plans = [Plan.of(seed) for seed in (3, 5, 12)]
    assert [plan.fault for plan in plans if not plan.in_init] == ["kill", "cut", "freeze"]
    command = [sys.executable, "-m", "tools.chaos", *(str(plan.seed) for plan in plans)]
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 of 3 runs passed" in done.stdout


@pytest.mark.thorough
def test_two_elastic_seeds():
    # In the second, a dropped rank wakes when the others have finished.
    command = [sys.executable, "-m", "tools.chaos", "--elastic", "1", "18"]
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=400)
    assert "2 of 2 runs passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"injected": False}, "the job failed before its fault"),
        ({"statuses": {0: None, 1: 1}}, "rank 0 hangs"),
        ({"statuses": {0: -11, 1: 1}}, "rank 0 ended with status -11, and not by its error"),
        ({"statuses": {LAUNCHER: 0}}, "the launcher reports success"),
        ({"leftovers": ["python"]}, "left behind: python"),
        (
            {"endings": {0: RIGHT._replace(kind="WrongResult"), 1: RIGHT}},
            "rank 0 raised WrongResult",
        ),
        ({"endings": {0: RIGHT, 1: RIGHT._replace(ranks=[0])}}, "rank 1 names [0]"),
    ],
)
def test_each_kind_of_bad_ending_is_seen(change, fault):
    good = Observed(injected=True, statuses={0: 1, 1: 1}, endings={0: RIGHT, 1: RIGHT})
    assert problems_in(FREEZE, dataclasses.replace(good, **change)) == ([fault] if fault else [])


@pytest.mark.parametrize(
    ("used", "surplus", "commit", "fault"),
    [
        ([0, 1, 2, 3], 0, [0, 1, 2, 3], None),
        ([0, 1, 2, 3], 1, [0, 1, 2, 3], "rank 1 ends with another state than rank 0"),
        ([0, 1, 2, 3], 0, [3, 2, 1, 0], "the commit of step 1 was lost"),
        ([0, 1, 2, 2], 0, [0, 1, 2, 2], "epoch 0 used a sample twice"),
    ],
)
def test_each_kind_of_bad_elastic_ending_is_seen(used, surplus, commit, fault):
    def steps(samples):
        return [[0, [samples[:2], samples[2:]]]]

    plan = dataclasses.replace(ElasticPlan.of(0), samples=4, min_np=2, incidents=())
    weights = gradient(used, plan.weights)
    results = [(steps(used), weights), (steps(used), weights + surplus)]
    events = [["committed", 1, digest(steps(commit))]]
    assert elastic_checks.problems_in(plan, results, events) == [fault] * bool(fault)
