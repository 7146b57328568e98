"""The schedule and the arithmetic, with scripted times in place of ranks."""

import csv
import json

import numpy as np
import pytest

from commlib.bench import progress
from commlib.bench.candidates import Candidate, Setting
from commlib.bench.harness import Harness
from commlib.bench.plan import Plan
from commlib.bench.workers import WorkersError
from commlib.bench.workloads.collectives.workload import Collectives

PLAN = Plan(ranks=4, rounds=3)
OURS = Candidate("ours", settings=[Setting("own")])
PEER = Candidate("peer", settings=[Setting("a"), Setting("b")], is_peer=True)


def report(*suite):
    return Collectives().report(list(suite))


class Scripted:
    """Its slower rank takes each of `times` in order. When they run out, it fails."""

    def __init__(self, name, times, wrong, singles, order, slow):
        self.name, self.times, self.wrong = name, times, wrong
        self.singles, self.order, self.slow = singles, order, slow

    def call(self, method, timeout, **arguments):
        if method == "hello":
            return [{"rank": 0, "size": PLAN.ranks}]
        if method == "warm_up":
            self.order.append(f"{self.name} warms up")
            return [3 if self.name == self.slow else arguments["passes"]] * 2
        if method != "measure":
            return [self.wrong, 0]
        self.order.append(self.name)
        if not self.times:
            raise WorkersError("too slow")
        if isinstance(seconds := self.times.pop(0), tuple):
            gross, baseline = seconds
            return [{"seconds": 0, "baseline": baseline}, {"seconds": gross, "baseline": 0}]
        slower = {"seconds": seconds, "singles": self.singles}
        return [{"seconds": 0, "singles": [0] * len(self.singles)}, slower]

    def pause(self):
        pass

    def close(self, failed):
        return set()


@pytest.fixture
def run():
    """Run the rounds. Each setting has three times for the first size, then for the second.

    With `buffers` there is one size, three times for each way, and a list of results. A time may
    then be a pair: with the call, and without it.
    """

    def run(benchmark="allreduce", wrong=(), singles=(1,), slow="", buffers=(), plan=PLAN, **times):
        def start(plan, candidate, setting):
            name = setting.name
            own = times.get(name, steady(1, 1))
            return Scripted(name, own, name in wrong, singles, run.order, slow)

        run.order = []
        with Harness(plan, [OURS, PEER], start_workers=start) as harness:
            if buffers:
                return Collectives(sizes=(8,), buffers=buffers).measure(harness, progress.hidden)
            return Collectives((benchmark,), (8, 1024)).measure(harness, progress.hidden)[0]

    return run


def steady(*times):
    return [seconds for seconds in times for _ in range(PLAN.rounds)]


def test_rounds_are_interleaved(run):
    run()
    assert run.order == (["own warms up", "a warms up", "b warms up"] + ["own", "a", "b"] * 3) * 2


@pytest.mark.parametrize(("b", "rounds"), [([4, 4, 4], 3), ([4, 2.9, 4, 1, 1], 5)])
def test_only_a_peer_that_is_always_far_behind_stops_early(run, b, rounds):
    plan = Plan(ranks=PLAN.ranks, rounds=5)
    (results,) = run(buffers=("reused",), plan=plan, own=[9] * 5, a=[1, 2, 1, 1, 1], b=list(b))
    assert [len(series.rounds) for series in results.series] == [5, 5, rounds]
    assert results.notes == []


def test_a_warm_up_that_was_cut_short_is_named(run):
    note = "peer (a) made only 3 of its 40 untimed calls at 8 B, in half of --timeout."
    assert run(slow="a").notes[0] == note


def test_the_writes_and_reads_of_the_same_round_are_subtracted(run):
    own = [*steady(1), (12, 10), (23, 20), (30, 31)]
    suite = run(
        buffers=("reused", "rewritten"), own=own, a=steady(4, (20, 14)), b=steady(5, (9, 1))
    )
    document = json.loads(report(*suite).to_json())
    assert document["contenders"] == document["buffers"]["reused"]
    (ours,), (peer,) = (each["sizes"] for each in document["buffers"]["rewritten"])
    assert (ours["seconds"], ours["gross_seconds"], ours["speedup"]) == (2, 23, 3)
    assert (peer["seconds"], peer["gross_seconds"], peer["setting"]) == (6, 20, "a")
    rows = csv.DictReader(report(*suite).to_csv().splitlines())
    assert [(r["buffers"], r["seconds"], r["gross_seconds"]) for r in rows][::2] == [
        ("reused", "1.0", ""),
        ("rewritten", "2.0", "23.0"),
    ]


def test_a_call_that_noise_hides_has_its_gross_time_and_no_speedup(run):
    (results,) = run(buffers=("fresh",), own=steady((9, 10)), a=steady((5, 1)), b=steady((5, 1)))
    figures = results.figures(OURS, 8)
    assert (figures.seconds, figures.speedup) == (9, None)
    assert results.notes == [
        "ours has its gross time at 8 B on fresh buffers: noise hid the call's own."
    ]


def test_the_speedup_is_over_the_best_median_at_each_size(run, capsys):
    results = run(own=[1, 9, 1, 1, 9, 1], a=[2, 0.1, 3, 50, 50, 50], b=steady(5, 8))
    ours, peer = json.loads(report(results).to_json())["contenders"]
    assert [(s["setting"], s["seconds"]) for s in peer["sizes"]] == [("a", 2), ("b", 8)]
    assert [s["speedup"] for s in ours["sizes"]] == [2, 8]
    assert ours["mean_speedup"] == pytest.approx(4)
    report(results).show()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["1", "KiB", "1,000,000", "8,000,000", "8.00x"] in rows
    assert ["geomean", "4.00x"] in rows


def test_the_spread_is_that_of_the_slowest_rank_s_single_calls(run):
    singles = list(np.random.default_rng(0).lognormal(size=150))
    figures = run(singles=singles).figures(OURS, 8)
    assert figures.calls == 450
    assert figures.mean == pytest.approx(np.mean(singles))
    assert figures.median == pytest.approx(np.median(singles))
    assert figures.p99 == np.percentile(singles * 3, 99, method="inverted_cdf")


@pytest.mark.parametrize(
    ("benchmark", "algorithm", "bus"),
    [
        ("allreduce", 512, 768),
        *[(name, 512, 512) for name in ("broadcast", "reduce")],
        *[(name, 512, 384) for name in ("allgather", "alltoall", "reducescatter")],
        *[(name, 512, 384) for name in ("gather", "scatter")],
        *[(name, 1024, 1024) for name in ("latency", "multi-latency")],
        ("bandwidth", 64 * 512, 64 * 512),
        ("bidirectional-bandwidth", 128 * 512, 128 * 512),
    ],
)
def test_bandwidth_of_a_kibibyte_in_two_seconds_on_four_ranks(run, benchmark, algorithm, bus):
    figures = run(benchmark, own=steady(2, 2)).figures(OURS, 1024)
    assert (figures.algorithm_bandwidth, figures.bus_bandwidth) == (algorithm, bus)


def test_a_size_too_small_to_split_counts_what_really_moves(run):
    figures = run("allgather").figures(OURS, 8)
    assert (figures.bytes, figures.actual_bytes, figures.algorithm_bandwidth) == (8, 16, 16)


def test_a_wrong_peer_sets_no_time_and_fails_the_run(run):
    results = run(a=steady(0.1, 0.1), b=steady(3, 3), wrong=["a"])
    assert results.speedup(OURS, 8) == 3
    assert not results.passed


def test_a_size_that_timed_out_is_named_and_not_tried_again(run):
    results = run(a=steady(2), b=[])
    assert (run.order.count("a"), run.order.count("b")) == (4, 1)
    assert results.notes == [
        "peer (b) failed from 8 B up: too slow",
        "peer (a) failed from 1 KiB up: too slow",
    ]
    assert results.speedup(OURS, 8) == 2
    assert results.mean_speedup(OURS) is None
    assert results.passed


def test_csv_has_a_row_for_each_figure_and_leaves_a_missing_one_empty(run):
    suite = [run(own=steady(1, 2), a=steady(4), b=[]), run("barrier")]
    rows = csv.DictReader(report(*suite).to_csv().splitlines())
    assert [(r["benchmark"], r["library"], r["bytes"], r["seconds"]) for r in rows] == [
        ("allreduce", "ours", "8", "1.0"),
        ("allreduce", "ours", "1024", "2.0"),
        ("allreduce", "peer", "8", "4.0"),
        ("allreduce", "peer", "1024", ""),
        ("barrier", "ours", "0", "1.0"),
        ("barrier", "peer", "0", "1.0"),
    ]


def test_the_plot_has_the_libraries_side_by_side(run):
    pytest.importorskip("matplotlib", reason="it is optional")
    time, bandwidth = report(run(own=steady(1, 2), a=steady(3, 4), b=[])).draw().axes
    assert {line.get_label(): list(line.get_ydata()) for line in time.lines} == {
        "ours": [1e6, 2e6],
        "peer": [3e6, 4e6],
    }
    assert list(bandwidth.lines[0].get_ydata()) == pytest.approx([12e-9, 768e-9])
