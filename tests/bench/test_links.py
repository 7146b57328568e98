"""`commlib bench links`: its reasoning on scripted figures, and real links that are throttled."""

import csv
import itertools
import json
import subprocess
import sys

import pytest

from benchmarks.network.ranks import consecutive, launcher
from commlib.bench import progress
from commlib.bench.harness import Harness
from commlib.bench.plan import Plan
from commlib.bench.workers import WorkersError
from commlib.bench.workloads.links.workload import Links, schedule
from commlib.cli import main

# For so long that a throttled link uses up its burst allowance, even on a busy machine.
PACE = ["--size=256KiB", "--seconds=0.4", "--timeout=120"]
LINKS = [sys.executable, "-m", "commlib", "bench", "links", *PACE]
FAST, SLOW = 1.25e9, 1.25e8


class Scripted:
    """A rank on each host. `figures(source, target, is_alone)` overrides a good link's."""

    def __init__(self, hosts, figures):
        self.hosts, self.figures = hosts, figures

    def call(self, method, timeout, pairs=(), **_):
        if method == "hello":
            place = {"size": self.hosts, "local_rank": 0}
            return [{"rank": rank, "host": f"n{rank}", **place} for rank in range(self.hosts)]
        answers = []
        for source, target in pairs:
            found = {"latency": 1e-5, "bandwidth": FAST, "wrong": 0}
            found |= self.figures(source, target, len(pairs) == 1) or {}
            if "error" in found:
                raise WorkersError(found["error"])
            answers += [{"rank": target, "wrong": found.pop("wrong")}, {"rank": source, **found}]
        return answers

    def pause(self):
        pass

    def close(self, failed):
        return set()


def report(hosts, figures, **options):
    plan, workload, workers = Plan(ranks=hosts), Links(**options), Scripted(hosts, figures)
    with Harness(plan, workload.candidates(plan), start_workers=lambda *_: workers) as harness:
        return workload.report(workload.measure(harness, progress.hidden))


def slow_where(condition):
    return lambda source, target, _: condition(source, target) and {"bandwidth": SLOW}


@pytest.mark.parametrize("count", [2, 3, 4, 7, 16])
def test_every_direction_is_timed_once_in_few_steps(count):
    ranks = list(range(0, 3 * count, 3))
    steps = list(schedule(ranks))
    assert sorted(itertools.chain(*steps)) == list(itertools.permutations(ranks, 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in steps)
    assert len(steps) <= 2 * count


@pytest.mark.parametrize(
    ("hosts", "condition", "named"),
    [
        (3, lambda *pair: 1 in pair, ["host: n1, in sending and receiving"]),
        (5, lambda source, target: target == 4, ["host: n4, in receiving"]),
        (4, lambda *pair: set(pair) == {0, 2}, ["link: n0 to n2", "link: n2 to n0"]),
        (2, lambda source, target: source == 1, ["link: n1 to n0"]),
        (5, lambda s, t: s == 0 or (s, t) == (2, 3), ["host: n0, in sending", "link: n2 to n3"]),
    ],
)
def test_the_fault_is_named_and_nothing_else(hosts, condition, named):
    found = report(hosts, slow_where(condition))
    assert found.notes == [
        "A usual link: 10.0 Gbit/s, 10.0 microseconds.",
        *(f"Slow {name}: 1.00 Gbit/s, 10.0 microseconds." for name in named),
    ]
    assert not found.passed


def test_a_long_delay_makes_a_link_slow():
    found = report(4, lambda *link: {"latency": 1e-3 if link[:2] == (0, 1) else 3e-5})
    assert found.document["slow_links"] == [["n0", "n1"]]


def test_a_link_that_is_slow_only_beside_others_is_not_slow():
    found = report(6, lambda source, target, alone: source == 2 and not alone and {"latency": 1})
    assert found.passed
    assert found.notes[1:] == ["No link is slow."]


def test_links_that_are_all_slow_show_only_against_min_gbit():
    everywhere = slow_where(lambda *_: True)
    assert report(3, everywhere).passed
    assert report(3, everywhere, min_gbit=10).notes[1:] == ["Every link is slow."]


@pytest.mark.parametrize(
    ("fault", "line"),
    [
        ({"error": "no result in 15 s"}, "Failed link: n3 to n1: no result in 15 s"),
        ({"wrong": 7}, "Faulty link: n3 to n1: 7 elements arrived wrong."),
    ],
)
def test_a_broken_link_is_told_from_those_timed_with_it(fault, line):
    found = report(4, lambda source, target, _: (source, target) == (3, 1) and fault)
    assert found.notes[1:] == [line]
    assert not found.passed


def test_many_hosts_get_a_row_each_and_no_matrix(capsys):
    report(20, slow_where(lambda source, target: source == 7)).show()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["n7", "1.00", "10.0", "10.0"] in rows
    assert ["n8", "10.0", "10.0", "10.0"] in rows


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("-n 1", "at least two ranks"),
        ("--factor 1", "above 1"),
        ("--min-gbit nan", "--min-gbit must be"),
        ("--size 0", "is not a size"),
        ("--csv /", "Is a directory"),
    ],
)
def test_bad_arguments(args, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "links", *args.split()])
    assert message in capsys.readouterr().err


def run(command):
    # Load can make one link many times slower than another, but never as slow as a throttled one.
    limits = ["--factor=1e6", "--min-gbit=0.016"]
    return subprocess.run([*command, *limits], capture_output=True, text=True, timeout=400)


@pytest.mark.thorough
def test_a_throttled_host_is_named_under_a_launcher(new_cluster, tmp_path):
    hosts = new_cluster(3).hosts
    hosts[1].throttle(8)
    table = tmp_path / "links.csv"
    done = run([*launcher(consecutive(hosts, 2)), *LINKS, f"--csv={table}"])
    assert done.returncode == 1, done.stderr
    assert done.stdout.count("Slow host") == 1
    assert "Slow host: host1, in sending and receiving: 0.00" in done.stdout
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["wrong"] for row in rows] == ["0"] * 6
    for row in rows:
        if "host1" in (row["source"], row["target"]):
            assert float(row["bandwidth"]) < 1.5e6


def test_one_throttled_link_is_named_over_ssh(new_cluster):
    from tools import sshd

    if problem := sshd.problem():
        pytest.skip(problem)
    hosts = new_cluster(3).hosts
    hosts[2].throttle_towards(hosts[0], 8)
    with sshd.Servers(hosts) as servers:
        where = ["-H", "host0,host1,host2", "--ssh-command", servers.command]
        done = run(hosts[0].command(*LINKS, *where, "--json=-"))
    assert done.returncode == 1, done.stderr
    found = json.loads(done.stdout)
    assert (found["slow_hosts"], found["slow_links"]) == ({}, [["host2", "host0"]])
    assert "Slow link: host2 to host0" in done.stderr
