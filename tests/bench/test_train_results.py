"""The figures of `commlib bench train`, and the project's goals, from given measurements."""

import pytest

from benchmarks import goals
from commlib.bench.candidates import Candidate
from commlib.bench.plan import Plan
from commlib.bench.worker.slow_network.methods import choose
from commlib.bench.workloads.slow_network.results import Curve, MethodSeries, SlowNetworkResults
from commlib.bench.workloads.slow_network.workload import SlowNetwork
from commlib.bench.workloads.training.candidates import BASELINE, OURS
from commlib.bench.workloads.training.results import StepSeries, TrainingResults
from commlib.bench.workloads.training.workload import Training

MB = 10**6
DDP, OPTIMIZER = OURS
GLOO = "DDP on Gloo"


def series(name, steps_ms, setting="default", python="ours", **more):
    candidate = Candidate(name, python=python, is_peer=name not in (BASELINE, *OURS))
    return StepSeries(candidate, setting, rounds=[ms / 1e3 for ms in steps_ms], **more)


def results(*all_series, **plan):
    baselines = {s.candidate.python: s for s in all_series if s.candidate.name == BASELINE}
    timed = [each for each in all_series if each not in baselines.values()]
    for each in timed:
        each.baseline = baselines[each.candidate.python]
    candidates = [each.candidate for each in timed]
    return TrainingResults(
        plan=Plan(**plan), candidates=candidates, series=list(all_series), tensors=[40 * MB]
    )


def goals_of(found):
    return list(goals.on_one_host(Training().report(found).document))


def lines_of(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def full_run():
    return results(
        series(BASELINE, [20, 20, 20], memory=200 * MB),
        series(BASELINE, [50, 50, 50], python="theirs", memory=100 * MB),
        series(DDP, [40, 41, 42], memory=260 * MB, soak=[0, 0, 512 << 10]),
        series(OPTIMIZER, [29, 30, 31], memory=220 * MB, soak=[4096] * 3, small=[2e-5] * 3),
        series(GLOO, [80, 80, 80], "slow"),
        series(GLOO, [50, 50, 900], "fast"),
        series("Horovod", [120, 120, 120], "short cycle", "theirs", small=[4e-4, 2e-4, 1e-4]),
        series("Horovod", [90, 90, 90], "long cycle", "theirs", memory=170 * MB),
    )


def test_a_slow_period_cancels_within_its_round():
    found = results(series(BASELINE, [20, 90, 95, 20, 20]), series(GLOO, [30, 100, 105, 30, 99]))
    assert found.best(GLOO).added == pytest.approx((0.01, 0.01, 0.01))


def test_a_peer_is_measured_against_its_own_pytorch():
    best = full_run().best("Horovod")
    assert best.added.median == pytest.approx(0.04)
    assert best.extra_memory == 70 * MB


@pytest.mark.parametrize(
    ("name", "fault", "passed"),
    [
        (GLOO, "failed", True),
        (GLOO, "wrong", False),
        (OPTIMIZER, "failed", False),
        (BASELINE, "failed", False),
    ],
)
def test_what_fails_a_run(name, fault, passed):
    found = full_run()
    setattr(found.best(name), fault, True)
    report = Training().report(found)
    assert report.passed is report.document["passed"] is passed


def test_the_table(capsys):
    found = full_run()
    found.of(GLOO)[0].wrong = 1
    Training().report(found).show()
    lines = lines_of(capsys)
    assert (
        "Horovod 90.0 (90.0 to 90.0) 40.0 (40.0 to 40.0) 1.33x 200.0 (150.0 to 300.0) 70.0 "
        "long cycle"
    ) in lines
    assert "DDP on commlib 41.0 (40.5 to 41.5) 21.0 (20.5 to 21.5) 0.70x 60.0 512 default" in lines
    assert "DDP on Gloo WRONG" in lines
    assert not any("reached the weights" in line for line in lines)


def test_only_the_project_s_own_benchmark_shows_goals(capsys):
    report = Training().report(full_run())
    report.show()
    for_users = capsys.readouterr().out + report.to_json()
    assert "goal" not in for_users
    assert "MISSED" not in for_users
    goals.show(goals.on_one_host(report.document))
    assert "DDP on commlib: added time over DDP on Gloo's 0.70 0.333 MISSED" in lines_of(capsys)


def test_goals_use_each_peer_s_best_setting_for_each_figure():
    found = goals_of(full_run())
    assert [goal.value for goal in found] == pytest.approx([0.7, 1 / 3, 0.1, 1.5, 512, 0.5, 0])
    assert [found[i].met for i in (0, 2, 3, 4, 5, 6)] == [False, True, False, False, True, True]


def test_on_cuda_whole_steps_are_compared():
    found = results(
        series(BASELINE, [90]),
        series(DDP, [104]),
        series(OPTIMIZER, [106]),
        series("DDP on NCCL", [100]),
        device="cuda",
    )
    assert [goal.met for goal in goals_of(found)[:2]] == [True, False]


@pytest.mark.parametrize("gloo", [[], [series(GLOO, [19])], [series(GLOO, [], failed=True)]])
def test_no_goal_is_met_without_a_peer_s_figure(gloo):
    assert goals_of(results(series(BASELINE, [20]), series(DDP, [21]), *gloo))[0].met is None


def test_between_hosts_each_figure_is_of_the_best_setting(capsys):
    # By name and optimizer: the step, the seconds to 95% and the final accuracy.
    given = {
        ("uncompressed", "Adam"): (0.9, 4.0, 0.98),
        ("uncompressed", "SGD"): (None, 5.0, 0.97),
        ("onebit()", "Adam"): (0.14, 3.0, 0.99),
        ("onebit()", "SGD"): (None, 1.0, 0.96),
        ("PyTorch's model averaging", "Adam"): (0.3, 2.0, 0.97),
        ("PyTorch's model averaging", "SGD"): (None, 1.0, 0.5),
    }
    methods = choose(["onebit", "averaging"])
    named = {each.name: Candidate(each.name, is_peer=each.is_peer) for each in methods}
    found = SlowNetworkResults(plan=Plan(), candidates=[*named.values()], accuracy=0.95, seeds=1)
    for method in methods:
        step, seconds, accuracy = given[method.name, method.optimizer]
        timed = {"rounds": [step], "baseline": [0.1]} if step else {}
        curves = [Curve([0.5, seconds], [0.1, accuracy])]
        found.series += [
            MethodSeries(named[method.name], "", method=method, curves=curves, **timed)
        ]
    report = SlowNetwork().report(found)
    report.show()
    assert {"onebit() 40 20.0", "onebit() 1.00 96.0% SGD"} <= set(lines_of(capsys))
    values = [goal.value for goal in goals.between_hosts(report.document)]
    assert values == pytest.approx([5, None, 1, 0.5])
    found.of("onebit()")[1].wrong = 1
    SlowNetwork().report(found).show()
    assert lines_of(capsys).count("onebit() WRONG") == 2
    assert (report.passed, found.passed) == (True, False)
