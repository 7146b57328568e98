"""`commlib bench tune`."""

import json

import pytest
from spawning import COMMLIB

import commlib
from commlib.bench import progress
from commlib.bench.harness import Harness
from commlib.bench.plan import Plan
from commlib.bench.workloads.tune import Tune

QUICK = ["bench", "tune", "--rounds", "1", "--seconds", "0.001", "-o", "a b.json"]
ON_ONE_HOST = ["shm_ride", "shm_step", "shm_piece", "shm_direct"]


@pytest.mark.parametrize("launcher", [[], [*COMMLIB, "run", "-n", "2"]], ids=["alone", "launched"])
def test_it_writes_a_file_that_init_reads(spawn, launcher):
    file = spawn.folder / "a b.json"
    file.write_text("damaged")
    job = spawn.start([*launcher, *COMMLIB, *QUICK], {"COMMLIB_TUNING": file}).finish()
    assert f"COMMLIB_TUNING='{file}'" in job.out
    assert [job.out.count(name) for name in ON_ONE_HOST] == [1] * len(ON_ONE_HOST)
    document = json.loads(file.read_text())
    assert len(document["thresholds"]) == job.out.count("kept")
    assert (document["about"]["ranks"], document["about"]["transport"]) == (2, "shm")
    commlib.init(tuning=file).close()


@pytest.mark.thorough
def test_between_hosts_it_tries_the_thresholds_of_the_network(spawn, ssh_cluster):
    cluster, logins = ssh_cluster
    flags = "-H", "host0,host1,host2", "--ssh-command", logins.command
    job = spawn.start(cluster.hosts[0].command(*COMMLIB, *QUICK, *flags, folder=spawn.folder))
    named = [word for word in job.finish().out.split() if word.count("_") == 1]
    assert named[:3] == ["ride_total", "ring_piece", "chain_broadcast"]


class Scripted:
    """A threshold's second value has the gain in `first`, and timed alone that in `again`."""

    def __init__(self, first, again):
        self.first, self.again, self.defaults = first, again, []

    def call(self, method, timeout, choices=(), **_):
        if method == "hello":
            return [{"rank": 0, "size": 2, "local_rank": 0, "transport": "shm"}]
        [name] = choices[1].keys() - choices[0].keys()
        gains = [self.again[name]] if len(choices) == 2 else [1, self.first[name], 1, 1]
        self.defaults.append(choices[0])
        return [[[[1, *(1 / gain for gain in gains)]]]]

    def pause(self):
        pass

    def close(self, failed):
        return set()


def test_only_a_gain_that_repeats_is_kept(tmp_path):
    first = {"shm_ride": 1.5, "shm_step": 1.5, "shm_piece": 1.02, "shm_direct": 0.9}
    workers = Scripted(first, again={"shm_ride": 1.3, "shm_step": 1.0})
    plan, workload = Plan(), Tune(str(tmp_path / "tuning.json"))
    with Harness(plan, workload.candidates(plan), start_workers=lambda *_: workers) as harness:
        assert workload.measure(harness, progress.hidden).kept == {"shm_ride": 1024}
    assert workers.defaults[-1] == {"shm_ride": 1024}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-o", "no/such.json"], "cannot write"),
        (["-o", "."], "ordinary file"),
        (["-n", "1"], "two ranks"),
    ],
)
def test_bad_arguments(spawn, flags, words):
    assert words in spawn.start([*COMMLIB, *QUICK, *flags]).finish(2).err
