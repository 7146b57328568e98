"""A few DDP runs of `make chaos`, and that their checks can fail."""

import dataclasses
import subprocess
import sys

import pytest
from pages import ROOT

pytest.importorskip("torch")

from tools.chaos.ddp.checks import problems_in
from tools.chaos.ddp.plan import Model, Plan
from tools.chaos.ddp.rank import Result, share_of
from tools.chaos.ddp.training import Training


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["--shrink", "--elastic-ddp"])
def test_two_seeds(kind):
    command = [sys.executable, "-m", "tools.chaos", kind, "--jobs", "1", "1", "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert "2 of 2 runs passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("first", "second", "fault"),
    [
        ({}, {}, None),
        ({}, {"sizes": [2, 2]}, "rank 1 ends with another state than rank 0"),
        ({}, {"resumptions": [(1, 0, 0)]}, "rank 1 went back from step 1 to 0"),
        ({}, {"resumptions": [(0, 0, 1)]}, "shrink returned 0 on rank 1, after 1 steps"),
        (*[{"sizes": [2, 2]}] * 2, "the weights are not those of the steps that were taken"),
    ],
)
def test_each_kind_of_bad_ending_is_seen(first, second, fault):
    plan = dataclasses.replace(Plan.of(0), model=Model(4, ()))
    training = Training(plan.model)
    for step, size in enumerate([3, 2]):
        training.step(*(share_of(step, rank) for rank in range(size)))
    good = Result([3, 2], training.weights(), [(1, 1, 1)])
    results = [good._replace(**first), good._replace(**second)]
    assert problems_in(plan, results) == [fault] * bool(fault)
