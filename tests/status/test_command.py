"""`commlib status`, against jobs on hosts of their own, where no other job can be seen."""

import contextlib
import io
import json
import os
import signal
import socket
import struct
import subprocess

import numpy as np
import pytest
from harness import DEADLINE, assert_works, wait_until
from spawning import COMMLIB, state_of

from commlib import ANY
from commlib.cli import main
from commlib.status.protocol import local_jobs

LONG_TIMEOUT = ["--timeout", str(DEADLINE / 2)]
NOBODY = 65534


@pytest.fixture
def hosts(new_cluster):
    return new_cluster(3).hosts


@pytest.fixture
def status(new_job):
    """`status(host, *words)` runs the command there, and gives its status, output and errors."""
    clients = {}

    def run(host, *words):
        def command(_):
            out, err = io.StringIO(), io.StringIO()
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
                return main(["status", *words]), out.getvalue(), err.getvalue()

        if host not in clients:
            clients[host] = new_job(1, hosts=[host])
        return clients[host].run(command, connect=False)[0]

    return run


def ask_until(status, host, condition, timeout=LONG_TIMEOUT):
    """Return the one job on `host`, once `condition` holds for it."""
    seen = []

    def holds():
        seen[:] = json.loads(status(host, "--json", *timeout)[1])["jobs"]
        return condition(*seen)

    wait_until(holds)
    return seen[0]


def states(job):
    return [rank["state"] for rank in job["ranks"]]


def test_a_late_rank_is_found_from_any_host(new_job, hosts, status):
    job = new_job(8, hosts=[hosts[rank // 3] for rank in range(8)])
    job.run(assert_works)
    job.start(lambda comm: comm.allreduce(np.ones(4, np.float32)), set(range(8)) - {5})
    for host in hosts:
        found = ask_until(status, host, lambda job: states(job).count("in a call") == 7)
        assert found["waiting_for"] == [5]
        assert not found["deadlock"]
        assert [rank["pid"] for rank in found["ranks"]] == [job.pid(rank) for rank in range(8)]

    command = hosts[2].command(*COMMLIB, "status", "--calls", *LONG_TIMEOUT)
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=True)
    lines = [" ".join(line.partition(", for ")[0].split()) for line in done.stdout.splitlines()]
    assert lines[:4] == [
        f"job {found['job']}: 8 ranks on 3 hosts",
        "ranks 0-4, 6-7 host0, host1, host2 in #2 allreduce(sum) float32[4]",
        f"rank 5 host1 (pid {job.pid(5)}) outside commlib since #1 allreduce(sum) int32[100]",
        "rank 0:",
    ]
    assert done.stdout.count("done     start-up") == 8
    assert lines[-1] == "Waiting for rank 5."

    job.start(lambda comm: comm.allreduce(np.ones(4, np.float32)), [5])
    job.results()
    assert status(hosts[0], *LONG_TIMEOUT)[1].endswith("No rank is waiting for another.\n")


def test_waits_are_followed_through_groups_and_messages(new_job, hosts, status):
    def work(comm):
        group = comm.split(0 if comm.rank in (1, 3) else None, key=-comm.rank)
        if comm.rank == 0:
            comm.barrier()
        elif comm.rank == 1:
            group.barrier()
        elif comm.rank == 3:
            comm.recv(np.empty(1), 2)

    job = new_job(4, hosts=[hosts[0]] * 4)
    job.run(assert_works)
    job.start(work)
    job.results([2])
    found = ask_until(status, hosts[0], lambda job: job["waiting_for"] == [2] and job["waits"][2:])
    waits = {wait["ranks"][0]: wait["waiting_for"] for wait in found["waits"]}
    assert waits == {0: [1, 2, 3], 1: [3], 3: [2]}
    assert "in #1 barrier with ranks 1, 3" in status(hosts[0], *LONG_TIMEOUT)[1]

    job.start(lambda comm: comm.recv(np.empty(1), 3), [2])
    assert ask_until(status, hosts[0], lambda job: job["deadlock"])["waiting_for"] == [2, 3]
    assert "ranks 2-3 wait for each other" in status(hosts[0], *LONG_TIMEOUT)[1]


def test_a_receive_from_any_source_waits_for_the_ranks_that_have_not_left(new_job, hosts, status):
    job = new_job(4, hosts=[hosts[0]] * 4)
    job.run(assert_works)
    job.start(lambda comm: comm.close(), [3])
    job.start(lambda comm: comm.recv(np.empty(1), ANY), [0])
    job.start(lambda comm: comm.recv(np.empty(1), 0), [1])
    found = ask_until(status, hosts[0], lambda job: job["waits"][1:] and "left" in states(job))
    assert {wait["ranks"][0]: wait["waiting_for"] for wait in found["waits"]} == {0: [1, 2], 1: [0]}
    assert found["waiting_for"] == [2]

    job.start(lambda comm: comm.recv(np.empty(1), 0), [2])
    assert ask_until(status, hosts[0], lambda job: job["deadlock"])["waiting_for"] == [0, 1, 2]


def test_frozen_and_dead_ranks_show(new_job, hosts, status):
    never = {"heartbeat_timeout": float("inf")}
    job = new_job(4, hosts=[hosts[0], hosts[0], hosts[1], hosts[2]])
    job.run(assert_works, **never)
    # Rank 0 is the first to be asked on its host, and rank 2 the only one on its.
    for rank in (0, 2):
        os.kill(job.pid(rank), signal.SIGSTOP)
        wait_until(lambda rank=rank: state_of(job.pid(rank)) == "T")
    job.start(lambda comm: comm.barrier(), [1, 3], **never)
    brief = ["--timeout", "0.5"]
    expected = ["not answering", "in a call"] * 2
    found = ask_until(status, hosts[0], lambda job: states(job) == expected, brief)
    assert found["waiting_for"] == [0, 2]
    assert found["ranks"][2]["host"] == "host1"
    code, text, _ = status(hosts[1], *brief)
    assert code == 0
    assert "rank 2  this host  not answering" in text
    assert "ask there" in text

    for rank in (0, 2):
        os.kill(job.pid(rank), signal.SIGKILL)
    ask_until(status, hosts[2], lambda job: states(job) == ["lost", "broken"] * 2)
    assert "broken in #2 barrier" in status(hosts[2], *LONG_TIMEOUT)[1]


def test_several_jobs_on_a_host_and_none(new_job, hosts, status):
    code, out, err = status(hosts[0], "--json")
    assert (code, json.loads(out)) == (1, {"version": 1, "jobs": []})
    assert "no job of yours" in err

    for size in (2, 3):
        new_job(size, hosts=[hosts[size - 2]] + [hosts[2]] * (size - 1)).run(assert_works)
    jobs = json.loads(status(hosts[2], "--json", *LONG_TIMEOUT)[1])["jobs"]
    assert sorted(job["size"] for job in jobs) == [2, 3]
    name = jobs[1]["job"]
    headings = [line for line in status(hosts[2], name[:9])[1].splitlines() if line[:3] == "job"]
    assert [line.split()[1] for line in headings] == [f"{name}:"]
    code, _, err = status(hosts[2], "xyz")
    assert code == 1
    assert name in err


def test_only_the_jobs_user_is_answered(new_job, hosts):
    def query(_):
        [(name, ranks)] = local_jobs().items()
        address = f"\0commlib-status-{os.geteuid()}-{name}-{ranks[0]}"

        def first_line(question):
            with socket.socket(socket.AF_UNIX) as client, contextlib.suppress(ConnectionError):
                client.settimeout(DEADLINE / 2)
                client.connect(address)
                client.sendall(question)
                with client.makefile("rb") as lines:
                    return lines.readline()
            return b""

        question = struct.pack("8sII", b"commlib?", 1, 1)
        assert len(json.loads(first_line(question))["members"]) == 2
        assert json.loads(first_line(struct.pack("8sII", b"commlib?", 9, 1)))["version"] == 1
        assert first_line(b"x" * 16) == b""
        os.seteuid(NOBODY)
        assert local_jobs() == {}
        assert first_line(question) == b""

    job = new_job(2, hosts=hosts[:2])
    job.run(assert_works)
    new_job(1, hosts=hosts[:1]).run(query, connect=False)
    job.run(assert_works)


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_a_bad_timeout_is_refused(seconds, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["status", f"--timeout={seconds}"])
    assert "positive number of seconds" in capsys.readouterr().err
