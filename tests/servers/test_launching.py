"""Starting servers: by our launcher, by hand, and by BytePS's variables."""

import re
import signal

import pytest
from harness import SHORT_TIMEOUT
from spawning import COMMLIB, eventually, free_port, python, state_of

import commlib
from commlib.runtime.servers import parse_servers, place

START = """
import numpy as np
from commlib.training import basics, byteps, collectives
def total(count=100_000):
    x = np.full(count, basics.rank() + 1, "f4")
    return int(collectives.allreduce([x], op=basics.Sum).wait()[0][-1])
def shares():
    return [round(x, 3) for x in basics.global_process_set.negotiator().servers.layout.shares]
def servers():
    lists = Path(f"/proc/{os.getppid()}/task").glob("*/children")
    pids = [int(pid) for each in lists for pid in read(each).split()]
    return [pid for pid in pids if read(f"/proc/{pid}/cmdline").endswith(b"server\\0")]
def read(path):
    try:
        return Path(path).read_bytes()
    except OSError:  # That thread or process has ended.
        return b""
basics.init()
"""
REPORT = START + "print(basics.rank(), basics.size(), total(), shares())\n"


def test_workers_see_only_workers_and_may_init_again(spawn):
    code = """
import commlib
with commlib.init() as comm:
    assert comm.size == int(os.environ["WORLD_SIZE"]) == 2
basics.shutdown()
basics.init()
assert total() == 3
"""
    job = spawn.launch(REPORT + code, 2, "--servers", "2").finish()
    assert job.lines == ["[0] 0 2 3 [0.5, 0.5]", "[1] 1 2 3 [0.5, 0.5]"]
    assert not job.err


def test_the_size_of_a_piece_can_be_set(spawn):
    def run(size):
        code = f"os.environ['COMMLIB_SERVER_PIECE'] = '{size}'{START}"
        piece = "basics.global_process_set.negotiator().servers.layout.piece"
        return spawn.launch(f"{code}print(total(3_000_000), {piece})", 2, "--servers", "1")

    assert run(1 << 18).finish().lines == ["[0] 3 262144", "[1] 3 262144"]
    assert "COMMLIB_SERVER_PIECE" in run("large").finish(1).last_error_line


def test_run_takes_servers_and_ends_those_that_nobody_needed():
    assert commlib.run(lambda: 7, 2, servers="workers", timeout=100) == [7, 7]


def test_a_failing_worker_is_the_first_failure_and_not_a_server(spawn):
    code = START + "total()\nassert rank == 0, 'mine'\ntotal()"
    job = spawn.launch(code, 2, "--servers", "1").finish(1)
    assert re.search("first failure: rank 1 .* AssertionError: mine", job.last_error_line)


# Each rank has sent some pieces of a sum when it ends, and waits for no result.
UNWAITED = """
import itertools
client = basics.global_process_set.negotiator().servers
def stream(tag, chunks, whole=client.stream):
    whole(tag, itertools.islice(chunks, 3))
    Path(f"halfway{rank}").touch()
    while not client._failure:
        time.sleep(0.01)
client.stream = stream
collectives.allreduce([np.ones(1_000_000)]).in_background()
wait_for("halfway0"), wait_for("halfway1")
"""


@pytest.mark.parametrize(
    "then", ["", "basics.shutdown(); basics.init(); assert total() == 3"], ids=["exit", "init"]
)
def test_a_sum_that_nobody_waits_for_fails_nothing(spawn, then):
    # A framework takes its time to exit, in which a failing server would be seen.
    slow_exit = "import atexit; atexit.register(time.sleep, 1)"
    assert spawn.launch(slow_exit + START + UNWAITED + then, 2, "--servers", "2").finish().err == ""


def test_a_server_that_is_started_by_hand_ends_well_after_such_a_sum(spawn):
    address = f"127.0.0.1:{free_port()}"
    server = spawn.start([*COMMLIB, "server", address])
    job = {"COMMLIB_SERVERS": 1, "COMMLIB_SERVER_ADDRESS": address}
    for each in [*(spawn.by_hand(START + UNWAITED, rank, 2, **job) for rank in range(2)), server]:
        assert each.finish().err == ""


def test_a_worker_that_skips_its_exit_handlers_does_not_stop_the_others(spawn):
    code = """
total()
if rank:
    wait_for("summed")
    os._exit(0)
Path("summed").touch()
while servers():
    time.sleep(0.01)
print("saved")
"""
    assert spawn.launch(START + code, 2, "--servers", "1").finish().out == "[0] saved\n"


def test_a_killed_server_is_the_first_failure(spawn):
    code = """
if rank == 0:
    (server,) = servers()
    os.kill(server, signal.SIGKILL)
while True:
    total()
"""
    job = spawn.launch(START + code, 2, "--servers", "1").finish(128 + signal.SIGKILL)
    assert re.search("first failure: rank 2 .* was killed by SIGKILL", job.last_error_line)
    assert job.err.count("PeerLostError: rank 2 died") == 2


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("3", [("u@a", 2), ("u@b", 1)]),
        ("workers", [("u@a", 1), ("u@b", 1)]),
        ("u@c:2,workers", [("u@c", 2), ("u@a", 1), ("u@b", 1)]),
        ("0", []),
    ],
)
def test_where_servers_go(given, expected):
    assert list(place(["u@a", "u@b"], parse_servers(given)).items()) == expected


@pytest.mark.parametrize(("given", "words"), [("-1", "negative"), ("a:x", "bad servers: .*'x'")])
def test_bad_servers_are_refused_before_anything_starts(spawn, given, words):
    assert re.search(words, spawn.launch("", 2, f"--servers={given}").finish(2).last_error_line)


def test_a_missing_server_is_named_at_the_timeout(spawn):
    env = {"COMMLIB_SERVERS": 1, "COMMLIB_SERVER_ADDRESS": f"127.0.0.1:{spawn.port}"}
    job = spawn.start(python(START), env | {"COMMLIB_TIMEOUT": SHORT_TIMEOUT}).finish(1)
    late = f"rank 1 did not reach init within {SHORT_TIMEOUT:g} s"
    assert f"{late} (the servers' ranks start at 1)" in job.err


def test_bytepss_variables_start_the_same_job_and_all_of_it_ends(spawn):
    job = {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": spawn.port}
    job |= {"DMLC_NUM_WORKER": 2, "DMLC_NUM_SERVER": 2, "NVIDIA_VISIBLE_DEVICES": "0,1"}
    code = REPORT + "byteps.suspend()\nbyteps.resume(2, 1)\nassert (total(), shares()) == (10, [1])"

    def start(role, *command, **env):
        return spawn.start([*COMMLIB, *command], job | {"DMLC_ROLE": role} | env)

    others = [start("server", "server"), start("server", "bpslaunch")]
    hosts = [start("worker", "bpslaunch", *python(code), DMLC_WORKER_ID=i) for i in range(2)]
    others.append(start("scheduler", "server"))
    for number, host in enumerate(hosts):
        assert host.finish().lines == [f"[{r}] {2 * number + r} 4 10 [0.5, 0.5]" for r in range(2)]
    assert [other.finish().err for other in others] == [""] * 3


def test_a_single_host_of_byteps_needs_no_scheduler(spawn):
    job = {"DMLC_ROLE": "worker", "DMLC_NUM_WORKER": 1, "DMLC_NUM_SERVER": 1}
    job |= {"DMLC_PS_ROOT_PORT": spawn.port, "BYTEPS_LOCAL_SIZE": 2}
    code = python(START + "print(total())")
    ranks = [spawn.start(code, job | {"BYTEPS_LOCAL_RANK": rank}) for rank in range(2)]
    assert [rank.finish().out for rank in ranks] == ["3\n", "3\n"]


def test_over_ssh_a_workers_link_carries_the_tensor_once(spawn, ssh_cluster):
    cluster, logins = ssh_cluster
    before = [host.bytes_sent() for host in cluster.hosts]
    idle = [set(host.processes()) for host in cluster.hosts]
    flags = "-H", "host0:2,host1:2", "--servers", "workers,host2", "--ssh-command", logins.command
    command = [*COMMLIB, "run", *flags, *python(START + "print(total(5_000_000), shares())")]
    job = spawn.start(cluster.hosts[0].command(*command, folder=spawn.folder)).finish()
    assert job.lines == [f"[{rank}] 10 [0.5, 0.25, 0.25]" for rank in range(4)]
    assert not job.err
    for host, sent, own in zip(cluster.hosts, before, idle, strict=True):
        assert (host.bytes_sent() - sent) / 20e6 == pytest.approx(1, abs=0.1)
        eventually(lambda h=host, own=own: not any(map(state_of, set(h.processes()) - own)))
