"""The command, and `horovod.run`."""

import json
import shlex
import signal
import sys

import pytest
from elastic_jobs import DISCOVER, ElasticJob
from spawning import Spawner


def test_ranks_see_horovods_variables(horovodrun):
    flags = """-np 2 -H localhost:1,127.0.0.1:3 --gloo -p 2222 --fusion-threshold-mb 2 --verbose
        --log-level ERROR --timeline-mark-cycles --no-stall-check --cycle-time-ms 0.1
        --stall-check-warning-time-seconds 5 --stall-check-shutdown-time-seconds=9"""
    job = horovodrun(*flags.split(), "--timeline-filename", "a $b.json", "env").finish()
    assert job.err == "horovodrun: no effect with commlib: --gloo --cycle-time-ms\n"
    for rank in range(2):
        expected = {
            "RANK": rank, "SIZE": 2, "LOCAL_RANK": rank, "LOCAL_SIZE": 2, "CROSS_RANK": 0,
            "CROSS_SIZE": 1, "FUSION_THRESHOLD": 2097152, "LOG_LEVEL": "ERROR",
            "TIMELINE": "a $b.json", "TIMELINE_MARK_CYCLES": 1, "STALL_CHECK_DISABLE": 1,
            "STALL_CHECK_TIME_SECONDS": 5, "STALL_SHUTDOWN_TIME_SECONDS": 9,
        }  # fmt: skip
        assert {f"[{rank}] HOROVOD_{k}={v}" for k, v in expected.items()} <= set(job.lines)


def test_an_elastic_job_adds_a_host(site, start, tmp_path):
    elastic_job = ElasticJob(tmp_path, lambda argv, _: start(*argv))
    elastic_job.set_hosts("localhost")
    flags = f"-np 1 --min-np 1 --max-np 2 {DISCOVER} --slots-per-host 1 --elastic-timeout 60"
    elastic_job.run(f"{flags} --reset-limit 1", program=[site / "bin" / "horovodrun"])
    elastic_job.generation(0)
    elastic_job.set_hosts("localhost:3")
    elastic_job.generation(0, 1)
    assert elastic_job.finish().lines == ["[0] done 0 2", "[1] done 1 2"]


def test_the_command_is_passed_as_typed(horovodrun):
    words = ["--hostfile", "-np", "--log", "-host", "--", "$HOME; `id`", "a=b", ""]
    code = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)"
    job = horovodrun("-np", "1", sys.executable, "-c", code, *words).finish(7)
    assert json.loads(job.out.removeprefix("[0] ")) == words


def test_the_command_does_not_inherit_pythons_signals(horovodrun):
    horovodrun("-np", "1", "sh", "-c", "kill -PIPE $$").finish(128 + signal.SIGPIPE)


def test_a_missing_command(horovodrun):
    assert "cannot run 'no-such-thing'" in horovodrun("-np", "1", "no-such-thing").finish(127).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give a number of ranks and a command"),
        ("-np -1", "must be a positive integer"),
        ("-np 3 -H localhost:2", "3 ranks do not fit in the 2 slots"),
        ("-np 2 --min-num-proc 3", "the minimum of 3 is more than the 2 to start with"),
    ],
)
def test_refusals(horovodrun, flags, message):
    assert message in horovodrun(*flags.split(), "true").finish(2).last_error_line


def test_run_calls_a_function(start):
    code = """if True:
        import os, horovod
        def ranks(a, func):
            return a + func + os.environ["HOROVOD_RANK"]
        print(horovod.run(ranks, ("a",), {"func": "b"}, np=2, hosts="localhost:2", use_gloo=True))
        print(horovod.run(ranks, ("c", "d"), min_num_proc=1, reset_limit=0))
        horovod.run(ranks, executable="python")
    """
    process = start(sys.executable, "-c", code).finish(1)
    assert process.out == "['ab0', 'ab1']\n['cd0']\n"
    assert "does not support the argument 'executable'" in process.last_error_line


def test_both_reach_other_hosts_with_all_variables(site, ssh_cluster, tmp_path):
    cluster, servers = ssh_cluster
    code = f"""if True:
        import os, horovod
        def ask():
            return os.uname().nodename, os.environ["MINE"]
        print(horovod.run(ask, np=2, hosts="host1:1,host2:1", ssh_identity_file="{servers.key}"))
    """
    env = {"PYTHONPATH": site, "MINE": "x", "COMMLIB_SSH_COMMAND": servers.command}
    remote = shlex.split("""-np 1 -H host2:1 sh -c 'echo $HOROVOD_HOSTNAME $(uname -n) $MINE'""")
    with Spawner(tmp_path) as spawner:
        function, command = (
            spawner.start(cluster.hosts[0].command(*argv, folder=tmp_path), env)
            for argv in ([sys.executable, "-c", code], [site / "bin" / "horovodrun", *remote])
        )
        assert function.finish().out == "[('host1', 'x'), ('host2', 'x')]\n"
        assert command.finish().out == "[0] host2 host2 x\n"
