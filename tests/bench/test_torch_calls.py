"""`make bench-torch`, and DeepSpeed as a peer."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

from benchmarks.torch_calls import __main__ as torch_calls
from benchmarks.torch_calls import candidates
from commlib.cli import main

HAS_DEEPSPEED = bool(importlib.util.find_spec("deepspeed"))


def test_each_goal_compares_its_own_pair_of_calls():
    small = {
        candidates.ARRAY: 0.5,
        candidates.TENSOR: 1,
        candidates.BACKEND: 6,
        candidates.EMPTY: 2,
    }
    large = {candidates.TENSOR: 2, candidates.BACKEND: 5, candidates.FUNCTION: 4}
    calls, sizes = [torch_calls.Row("all_reduce", small)], [torch_calls.Row("16 KiB", large)]
    found = [(goal.value, goal.met) for goal in torch_calls.find_goals(calls, sizes)]
    assert found == [(2, True), (3, False), (1.25, False), (None, None)]


@pytest.mark.thorough
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_a_run_measures_every_goal_that_has_its_peer(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["torch_calls", "--rounds=1", "--sizes=16KiB", "--json=-"])
    assert torch_calls.main() == 0
    document = json.loads(capsys.readouterr().out)
    measured = [goal["value"] is not None for goal in document["goals"]]
    assert measured == [True] * 7 + [HAS_DEEPSPEED] * 2
    assert all(candidates.GLOO in times for times in document["microseconds"].values())


@pytest.mark.thorough
@pytest.mark.skipif(not HAS_DEEPSPEED, reason="needs DeepSpeed")
def test_deepspeed_is_not_timed_on_integers_and_leaves_no_shared_memory(capsys):
    before = set(Path("/dev/shm").glob("deepspeed_*"))
    flags = ["--peer=deepspeed", "--dtype=int32", "--sizes=8B", "--rounds=1", "--json=-"]
    assert main(["bench", "allreduce", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["notes"] == ["DeepSpeed has no int32."]
    assert set(Path("/dev/shm").glob("deepspeed_*")) <= before
