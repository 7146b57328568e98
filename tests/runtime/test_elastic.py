"""Elastic jobs on this host."""

import importlib.util
import os
import signal
import sys

import pytest
from elastic_jobs import DISCOVER, LONG_COOLDOWN, NO_COOLDOWN, ElasticJob
from harness import SHORT_TIMEOUT
from spawning import ANNOUNCE, COMMLIB, eventually, state_of


@pytest.fixture
def elastic_job(spawn):
    return ElasticJob(spawn.folder, spawn.start)


def gone(*pids):
    eventually(lambda: not any(map(state_of, pids)))


def test_a_job_grows_and_shrinks_with_its_slots_and_outlasts_a_bad_script(elastic_job):
    elastic_job.set_hosts("localhost\n")
    job = elastic_job.run(f"-np 1 --max-np 3 {DISCOVER} --slots-per-host 1 --output-filename logs")
    elastic_job.generation(0)
    elastic_job.set_hosts("\ufeff# all of them\r\nlocalhost\tslots=2\r\n\r\n127.0.0.1:5\r\n")
    grown = elastic_job.generation(0, 1, 2)
    assert [(each["slot"], each["survivors"]) for each in grown] == [(0, 1), (1, 1), (2, 1)]
    assert grown[2]["step"] == grown[0]["step"] > 0

    elastic_job.set_hosts("<html>502 Bad Gateway</html>\n")
    elastic_job.wait_for_log("warning: the discovery script 'cat hosts' printed nonsense in line 1")
    elastic_job.set_hosts("localhost:2\n")
    elastic_job.generation(0, 1)
    gone(grown[2]["pid"])
    assert elastic_job.finish().lines == ["[0] done 0 2", "[1] done 1 2"]
    assert "host discovery works again" in job.err
    assert job.last_error_line == "commlib: finished with 2 ranks after 2 resets"
    assert (elastic_job.folder / "logs/rank.1/stdout").read_text() == "done 1 2\n"


def test_survivors_go_on_alone_and_a_newcomer_takes_the_free_slot(elastic_job, spawn):
    hold = "driver.worker == 3 and wait_for('come')"
    job = elastic_job.run(f"-np 3 --min-np 2 {NO_COOLDOWN}", BEFORE=hold)
    first = elastic_job.generation(0, 1, 2)
    os.kill(first[0]["pid"], signal.SIGKILL)
    assert [each["survivors"] for each in elastic_job.generation(1, 2)] == [
        0,
        0,
    ]  # No new rendezvous.
    elastic_job.touch("come")
    again = elastic_job.generation(1, 2, 3)
    assert [each["pid"] for each in again[:2]] == [each["pid"] for each in first[1:]]
    assert [(each["slot"], each["local_rank"]) for each in again] == [(1, "1"), (2, "2"), (0, "0")]
    assert "3 ranks" in spawn.start([*COMMLIB, "status"]).finish().out

    assert elastic_job.finish().lines == ["[1] done 0 3", "[2] done 1 3", "[3] done 2 3"]
    assert f"worker 0 (rank 0) on {first[0]['host']} (pid {first[0]['pid']}) was killed" in job.err
    assert job.last_error_line == "commlib: finished with 3 ranks after 2 resets"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_a_survivor_gives_up_cores_to_a_newcomer(elastic_job):
    elastic_job.set_hosts("localhost:1")
    elastic_job.run(f"-np 1 {DISCOVER}")
    assert os.sched_getaffinity(elastic_job.generation(0)[0]["pid"]) == os.sched_getaffinity(0)
    elastic_job.set_hosts("localhost:2")
    old, new = (each["pid"] for each in elastic_job.generation(0, 1))
    for thread in os.listdir(f"/proc/{old}/task"):
        assert os.sched_getaffinity(int(thread)).isdisjoint(os.sched_getaffinity(new))
    elastic_job.finish()


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_worker_is_killed(elastic_job, frozen):
    # Rank 1 alone has no majority, so with rank 0 frozen it is the launcher that decides.
    job = elastic_job.run(
        f"-np 2 --min-np 1 {LONG_COOLDOWN}", COMMLIB_HEARTBEAT_TIMEOUT=SHORT_TIMEOUT
    )
    pid = elastic_job.generation(0, 1)[frozen]["pid"]
    os.kill(pid, signal.SIGSTOP)
    elastic_job.generation(1 - frozen)
    gone(pid)
    assert elastic_job.finish().lines == [f"[{1 - frozen}] done 0 1"]
    assert ["did not respond", "was dropped by the others"][frozen] in job.err


def test_below_the_minimum_the_job_waits_for_a_replacement(elastic_job):
    elastic_job.run("-np 2 --min-np 2 --blacklist-cooldown-range 1 1")
    os.kill(elastic_job.generation(0, 1)[0]["pid"], signal.SIGKILL)
    elastic_job.wait_for_log("the job has 1 of the 2 workers that it needs, and waits up to 600 s")
    assert elastic_job.generation(1, 2)[0]["survivors"] == 1
    assert elastic_job.finish().last_error_line == "commlib: finished with 2 ranks after 1 reset"


def test_below_the_minimum_the_job_ends_with_the_reason(elastic_job):
    job = elastic_job.run(f"-np 2 --min-np 2 {LONG_COOLDOWN} --elastic-timeout 10")
    pids = [each["pid"] for each in elastic_job.generation(0, 1)]
    elastic_job.touch("raise1")
    *_, failure, reason = job.finish(1).err.splitlines()
    assert (
        reason == "commlib: the job has 1 of the 2 workers that it needs, and has waited for 10 s"
    )
    assert failure.startswith("commlib: latest failure: worker 1 (rank 1)")
    assert failure.endswith("exited with status 1 after KeyError: 'label'")
    assert "commlib: the ranks diverged at collective #" in job.err
    assert not any(map(state_of, pids))


def test_a_job_that_never_gets_its_slots_starts_nothing(elastic_job):
    elastic_job.set_hosts("localhost:1")
    job = elastic_job.run(
        f"-np 2 --min-np 1 {DISCOVER} --elastic-timeout 1", "print('ran')"
    ).finish(1)
    assert "of the 2 slots that the job starts with, and has waited for 1 s" in job.last_error_line
    assert job.out == ""


def test_past_the_reset_limit_the_job_ends_with_the_reason(elastic_job):
    job = elastic_job.run(f"-np 3 --min-np 1 {LONG_COOLDOWN} --reset-limit 1")
    pids = [each["pid"] for each in elastic_job.generation(0, 1, 2)]
    os.kill(pids[1], signal.SIGKILL)
    elastic_job.generation(0, 2)
    os.kill(pids[2], signal.SIGKILL)
    *_, failure, reason = job.finish(1).err.splitlines()
    assert reason == "commlib: the job needs another reset, and its limit is 1"
    assert "worker 2 (rank 1)" in failure
    assert job.out == ""


def test_newcomers_do_not_carry_on_without_a_member(elastic_job):
    elastic_job.set_hosts("localhost:1")
    job = elastic_job.run(
        f"-np 1 {DISCOVER}", BEFORE=f"driver.worker and ({ANNOUNCE}, time.sleep(99))"
    )
    elastic_job.generation(0)
    elastic_job.set_hosts("localhost:2")
    elastic_job.until((elastic_job.folder / "pid1").is_symlink)
    elastic_job.touch("raise0")
    assert "no worker is left" in job.finish(1).err
    assert job.last_error_line.startswith("commlib: first failure: worker 0 (rank 0)")


@pytest.mark.parametrize("newcomer", ["time.sleep(99)", "wait_for('ending')"])
def test_a_newcomer_at_the_end_does_not_hang_the_job(elastic_job, newcomer):
    elastic_job.set_hosts("localhost:1")
    linger = "Path('ending').touch(); time.sleep(1)"
    elastic_job.run(
        f"-np 1 {DISCOVER}", BEFORE=f"driver.worker and ({ANNOUNCE}, {newcomer})", AFTER=linger
    )
    elastic_job.generation(0)
    elastic_job.set_hosts("localhost:2")
    elastic_job.until((elastic_job.folder / "pid1").is_symlink)
    job = elastic_job.finish()
    assert (job.out, job.err) == ("[0] done 0 1\n", "")
    assert not state_of(int(os.readlink(elastic_job.folder / "pid1")))


@pytest.mark.parametrize(
    ("after", "status"),
    [("rank == 1 and sys.exit(7)", 7), ("rank == 1 and os.kill(os.getpid(), 9)", 0)],
)
def test_only_an_error_after_training_fails_the_job(elastic_job, after, status):
    elastic_job.touch("stop")
    elastic_job.run(f"-np 2 --min-np 1 {LONG_COOLDOWN}", AFTER=f"comm.close(); {after}").finish(
        status
    )


def test_a_command_that_cannot_work_is_not_tried_again(elastic_job, spawn):
    job = elastic_job.run(
        f"-np 2 --min-np 1 {NO_COOLDOWN}", "print('ran'); import no_such_thing"
    ).finish(1)
    assert job.lines == ["[0] ran", "[1] ran"]
    assert job.last_error_line.endswith(
        "after ModuleNotFoundError: No module named 'no_such_thing'"
    )
    missing = spawn.start([*COMMLIB, "run", "--min-np", "3", "no-such-thing"]).finish(127)
    cause = "cannot run 'no-such-thing': command not found"
    assert missing.err.count(f"commlib warning: {cause}") == 1
    assert missing.last_error_line == f"commlib: {cause}"


def test_a_warning_does_not_continue_a_progress_bar(spawn):
    script = """
    if [ $RANK = 0 ]; then printf 50%% >&2; exec sleep 600; fi
    until [ -e go ]; do sleep 0.05; done; exit 3
    """
    job = spawn.start([*COMMLIB, "run", "-n", "2", "--min-np", "1", "sh", "-c", script])
    eventually(lambda: job.err == "[0] 50%")
    (spawn.folder / "go").touch()
    eventually(lambda: "exited with status 3" in job.err)
    assert job.err.startswith("[0] 50%\ncommlib warning: worker 1 ")


def test_the_first_workers_get_the_variables_of_a_fixed_job(spawn):
    def variables(*flags):
        job = spawn.start([*COMMLIB, "run", "-n", "2", *flags, "env"]).finish()
        found = dict(line.split("=", 1) for line in job.lines if "=" in line)
        differs = ("MASTER_PORT", "COMMLIB_LAUNCHER", "COMMLIB_SECRET", "COMMLIB_RECORD")
        return {name: name[4:].startswith(differs) or value for name, value in found.items()}

    fixed = variables()
    assert (fixed["[1] MASTER_ADDR"], fixed["[1] MASTER_PORT"]) == ("127.0.0.1", True)
    numbers = {"[0] COMMLIB_WORKER": "0", "[1] COMMLIB_WORKER": "1"}
    assert variables("--min-np", "1") == fixed | numbers


def test_ddp_starts_in_an_elastic_job(spawn):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    code = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([2.0 + 2 * rank])).backward()
    print(model.module.weight.grad.item())
    dist.destroy_process_group()
    """
    job = spawn.launch(code, 2, "--min-np", "1", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert {"[0] 3.0", "[1] 3.0"} <= set(job.finish().lines)  # Gloo prints lines too.


def test_a_command_need_not_call_init(spawn):
    job = spawn.start([*COMMLIB, "run", "-np", "2", "--min-np", "1", "echo", "hi"]).finish()
    assert (job.lines, job.err) == (["[0] hi", "[1] hi"], "")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_the_launcher_even_a_hanging_script(elastic_job, number):
    script = elastic_job.folder / "find hosts"
    script.write_text("#!/bin/sh\ncat hosts || { ln -s $$ script; exec sleep 99; }\n")
    script.chmod(0o755)
    elastic_job.set_hosts("localhost:2")
    job = elastic_job.run("--min-np 2 --host-discovery-script 'find hosts'")
    pids = [each["pid"] for each in elastic_job.generation(0, 1)]
    (elastic_job.folder / "hosts").unlink()
    elastic_job.until((elastic_job.folder / "script").is_symlink)
    job.send_signal(number)
    job.finish(-number if number == signal.SIGKILL else 128 + number)
    gone(*pids, int(os.readlink(elastic_job.folder / "script")))


def test_run_returns_the_last_members_results_or_the_first_failure(spawn):
    code = """if True:
        import os, commlib
        from commlib.rendezvous import elastic
        def outlast():
            driver, comm = elastic.connection(), commlib.init()
            try:
                comm.barrier()
                driver.worker == 0 and os.kill(os.getpid(), 9)
                comm.barrier()
            except commlib.PeerLostError:
                comm = comm.shrink()
                assert driver.report(comm.members)
            comm.barrier()
            return comm.rank, driver.worker
        print(commlib.run(outlast, 3, min_np=2))
        try:
            commlib.run(lambda: {}["label"], 1, min_np=1)
        except commlib.RankError as error:
            print(error.rank, repr(error.__cause__))
    """
    job = spawn.start([sys.executable, "-c", code]).finish()
    assert job.out == "[(0, 1), (1, 2)]\n0 KeyError('label')\n"
