"""Elastic jobs on several hosts, with a real sshd on each. The launcher is on host0."""

import os
import signal
from pathlib import Path

import pytest
from elastic_jobs import DISCOVER, LONG_COOLDOWN, ElasticJob
from harness import SHORT_TIMEOUT
from spawning import eventually, state_of


@pytest.fixture
def elastic_job(site):
    return ElasticJob(site.spawn.folder, site.start)


def test_a_job_moves_to_other_hosts_but_not_to_a_word(elastic_job):
    elastic_job.set_hosts("host1")
    job = elastic_job.run(f"--min-np 1 --max-np 2 {DISCOVER} {LONG_COOLDOWN}")
    (first,) = elastic_job.generation(0)
    elastic_job.set_hosts("error")
    elastic_job.wait_for_log("warning: host discovery names none of the job's hosts")
    elastic_job.wait_for_log("error gets no new worker for 600 s")
    assert "waits" not in job.err

    elastic_job.set_hosts("host0\nhost2")
    # Either new worker may be ready first, and so get the state and rank 0.
    elastic_job.until(lambda: elastic_job.facts(2).get("workers") in ([2, 3], [3, 2]))
    order = elastic_job.facts(2)["workers"]
    elastic_job.generation(*order)
    moved = [elastic_job.facts(2), elastic_job.facts(3)]
    assert [each["host"] for each in (first, *moved)] == ["host1", "host0", "host2"]
    assert moved[0]["step"] > 0
    eventually(lambda: not state_of(first["pid"]))
    assert elastic_job.finish().lines == [f"[{w}] done {order.index(w)} 2" for w in (2, 3)]


def test_a_failing_hosts_cooldown_doubles(elastic_job):
    elastic_job.set_hosts("host0\nhost1")
    broken = "driver.worker in (1, 2) and sys.exit('no GPU')"
    job = elastic_job.run(
        f"--min-np 1 {DISCOVER} --cooldown-range 0.5 600 -x BEFORE", BEFORE=broken
    )
    assert elastic_job.generation(0, 3)[1]["host"] == "host1"
    cooldowns = [line for line in job.err.splitlines() if "no new worker" in line]
    assert cooldowns == [f"commlib warning: host1 gets no new worker for {s} s" for s in (0.5, 1)]
    elastic_job.finish()


def test_the_workers_of_a_host_share_one_agent_which_ends_with_the_last(elastic_job):
    def parent(pid):
        return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])

    elastic_job.set_hosts("host0\nhost1:1")
    elastic_job.run(f"--min-np 1 {DISCOVER}")
    elastic_job.generation(0, 1)
    elastic_job.set_hosts("host0\nhost1:3")
    (agent,) = {parent(each["pid"]) for each in elastic_job.generation(0, 1, 2, 3)[1:]}
    elastic_job.set_hosts("host0")
    elastic_job.generation(0)
    eventually(lambda: not state_of(agent))
    elastic_job.set_hosts("host0\nhost1")
    assert elastic_job.generation(0, 4)[1]["host"] == "host1"
    elastic_job.finish()


def test_a_death_that_the_launcher_saw_needs_no_majority(elastic_job):
    job = elastic_job.run(f"-H host1,host2 --min-np 1 {LONG_COOLDOWN}")
    os.kill(elastic_job.generation(0, 1)[0]["pid"], signal.SIGKILL)
    assert elastic_job.generation(1)[0]["survivors"] == 0  # No new rendezvous.
    assert elastic_job.finish().lines == ["[1] done 0 1"]
    assert "worker 0 (rank 0) on host1" in job.err


@pytest.mark.silence
@pytest.mark.parametrize("hosts", ["host1:2,host2", "host2,host1:2"])
def test_the_side_that_the_launcher_reaches_goes_on(elastic_job, site, hosts):
    job = elastic_job.run(
        f"-H {hosts} --min-np 1 {LONG_COOLDOWN}", COMMLIB_HEARTBEAT_TIMEOUT=SHORT_TIMEOUT
    )
    facts = elastic_job.generation(0, 1, 2)
    (survivor,) = (worker for worker in range(3) if facts[worker]["host"] == "host2")
    with site.cut_off(1):
        elastic_job.generation(survivor)
        cut = [each["pid"] for each in facts if each["host"] == "host1"]
        eventually(lambda: not any(map(state_of, cut)))
        assert elastic_job.finish().lines == [f"[{survivor}] done 0 1"]
    assert "host1 gets no new worker" in job.err
