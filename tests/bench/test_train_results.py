"""The figures and verdicts of `commlib bench train`, from given measurements."""

import json

import pytest

from commlib.bench.train import report
from commlib.bench.train.candidates import Candidate, Setting
from commlib.bench.train.goals import goals
from commlib.bench.train.plan import Plan
from commlib.bench.train.results import Results, Series

MB = 10**6


def series(library, steps_ms, setting="default", python="ours", **more):
    steps = [ms / 1e3 for ms in steps_ms]
    return Series(Candidate(library, python, []), Setting(setting, []), steps=steps, **more)


def results(*all_series, **plan):
    return Results(Plan(**plan), list(all_series), tensors=144, gradient_bytes=40 * MB)


def full_run():
    return results(
        series("none", [20, 20, 20], memory=200 * MB),
        series("none", [50, 50, 50], python="theirs", memory=100 * MB),
        series("ddp-commlib", [40, 41, 42], memory=260 * MB, soak=[0, 0, 512 << 10]),
        series("optimizer", [29, 30, 31], memory=220 * MB, soak=[4096] * 3, small=[2e-5] * 3),
        series("gloo", [80, 80, 80], "slow"),
        series("gloo", [50, 50, 900], "fast"),
        series("horovod", [120, 120, 120], "short cycle", "theirs", small=[4e-4, 2e-4, 1e-4]),
        series("horovod", [90, 90, 90], "long cycle", "theirs", memory=170 * MB),
    )


def test_a_slow_spell_cancels_within_its_round():
    found = results(series("none", [20, 90, 95, 20, 20]), series("gloo", [30, 100, 105, 30, 99]))
    assert found.added(found.best("gloo")) == pytest.approx((0.01, 0.01, 0.01))


def test_a_peer_is_measured_against_its_own_pytorch():
    found = full_run()
    best = found.best("horovod")
    assert found.added(best).median == pytest.approx(0.04)
    assert found.extra_memory(best) == 70 * MB


def test_goals_use_each_peer_s_best_setting_for_each_figure():
    found = goals(full_run())
    assert [goal.value for goal in found] == pytest.approx([0.7, 1 / 3, 0.1, 1.5, 512, 0.5, 0])
    assert [found[i].met for i in (0, 2, 3, 4, 5, 6)] == [False, True, False, False, True, True]


def test_on_cuda_whole_steps_are_compared():
    found = results(
        series("none", [90]),
        series("ddp-commlib", [104]),
        series("optimizer", [106]),
        series("nccl", [100]),
        device="cuda",
    )
    assert [goal.met for goal in goals(found)[:2]] == [True, False]


@pytest.mark.parametrize("gloo", [[], [series("gloo", [19])], [series("gloo", [], failed=True)]])
def test_no_goal_is_met_without_a_peer_s_figure(gloo):
    found = results(series("none", [20]), series("ddp-commlib", [21]), *gloo)
    assert goals(found)[0].met is None


@pytest.mark.parametrize(
    ("library", "fault", "passed"),
    [("gloo", "failed", True), ("gloo", "wrong", False), ("optimizer", "failed", False)],
)
def test_what_fails_a_run(library, fault, passed):
    found = full_run()
    setattr(found.best(library), fault, True)
    assert found.passed is passed
    assert json.loads(report.to_json(found))["passed"] is passed


def test_the_table(capsys):
    found = full_run()
    found.of("gloo")[0].wrong = True
    report.print_table(found)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert (
        "Horovod 90.0 (90.0 to 90.0) 40.0 (40.0 to 40.0) 200.0 (150.0 to 300.0) 70.0 long cycle"
        in lines
    )
    assert "DDP on Gloo WRONG" in lines
    assert "DDP on commlib: added time over DDP on Gloo's 0.70 0.6 MISSED" in lines
    assert not any("reached the weights" in line for line in lines)
