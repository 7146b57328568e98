"""Jobs whose processes have RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and no launcher."""

import signal
import socket
from pathlib import Path

import pytest
from spawning import eventually

JOIN = """
with join(Settings.load()) as group:
    print(*map(bytes.decode, group.allgather(b"%d" % rank)), group.address)
"""
REPORT_ERROR = """
try:
    join(Settings.load())
except CommError as error:
    print(type(error).__name__, getattr(error, "ranks", ""), error, flush=True)
"""
# The warning shows from outside that a rank is in the middle of its wait.
WARN_SOON = {"COMMLIB_STALL_WARNING": 0.05}


def waiting(spawn, code, ranks, size, **env):
    """Start ranks one by one, and return when each has joined the round."""
    processes = []
    for rank in ranks:
        processes.append(spawn.by_hand(code, rank, size, **{"COMMLIB_STALL_WARNING": 0.3} | env))
        eventually(lambda: "warning" in processes[-1].err)
    return processes


def listening_addresses(port):
    rows = [
        line.split()
        for table in Path("/proc/net").glob("tcp*")
        for line in table.read_text().splitlines()
    ]
    return [row[1][:-5] for row in rows if row[1].endswith(f":{port:04X}") and row[3] == "0A"]


def test_ranks_start_in_any_order(spawn):
    early = spawn.by_hand(JOIN, 2, 3, **WARN_SOON)
    eventually(lambda: "for rank 0" in early.err)
    for process in [spawn.by_hand(JOIN, 1, 3), spawn.by_hand(JOIN, 0, 3), early]:
        assert process.finish().out == "0 1 2 127.0.0.1\n"


@pytest.mark.parametrize("host", ["localhost", "::1", "[::1]"])
def test_names_and_ipv6(spawn, host):
    if ":" in host:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this host has no IPv6 loopback")
    for process in [spawn.by_hand(JOIN, rank, 2, MASTER_ADDR=host) for rank in range(2)]:
        assert process.finish().out == "0 1 127.0.0.1\n"


def test_joining_again_and_again_leaks_nothing(spawn):
    code = """
    import threading
    before = os.listdir("/proc/self/fd")
    with join(Settings.load()) as outer:
        for i in range(20):
            with join(Settings.load()) as group:
                assert group.allgather(b"%d" % i) == [b"%d" % i] * 3
        assert outer.allgather(b"outer") == [b"outer"] * 3
    print(os.listdir("/proc/self/fd") == before, threading.active_count())
    """
    for process in [spawn.by_hand(code, rank, 3) for rank in range(3)]:
        assert process.finish().out == "True 1\n"


@pytest.mark.parametrize("env", [{}, {"MASTER_ADDR": "unused", "LOCAL_WORLD_SIZE": 2}])
def test_one_host_listens_on_loopback_and_only_during_init(spawn, env):
    code = "join(Settings.load()).close(); print('joined', flush=True); time.sleep(30)"
    (first,) = waiting(spawn, code, [0], 2, **env)
    assert listening_addresses(spawn.port) == ["0100007F"]
    spawn.by_hand(code, 1, 2, **env)
    eventually(lambda: first.out)
    assert listening_addresses(spawn.port) == []


def test_a_missing_rank_is_named_to_all_who_came_and_a_retry_works(spawn):
    code = REPORT_ERROR + JOIN
    (first,) = waiting(spawn, code, [0], 4)
    impatient = "settings = Settings.load(timeout=4)" + code.replace(
        "Settings.load()", "settings", 1
    )
    second = spawn.by_hand(impatient, 2, 4)
    eventually(lambda: first.out and second.out)
    assert "rank 2 has waited" in second.err
    assert "for ranks 1, 3" in second.err
    for late in [spawn.by_hand(JOIN, rank, 4) for rank in (1, 3)]:
        late.finish()
    for process in (first, second):
        assert process.finish().out.splitlines() == [
            "CommTimeoutError [1, 3] ranks 1, 3 did not reach init within 4 s",
            "0 1 2 3 127.0.0.1",
        ]


def test_a_missing_rank_0_is_named_with_what_was_tried(spawn):
    process = spawn.by_hand(REPORT_ERROR, 1, 2, COMMLIB_TIMEOUT=0.2, COMMLIB_LOG_LEVEL="error")
    assert process.finish().out.startswith("CommTimeoutError [0] rank 0 did not answer")
    assert f"127.0.0.1:{spawn.port}: Connection refused" in process.out
    assert process.err == ""


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_is_known_with_no_timeout(spawn, victim):
    processes = waiting(spawn, REPORT_ERROR, range(3), 4, COMMLIB_TIMEOUT="inf")
    processes.pop(victim).kill()
    for process in processes:
        assert process.finish().out.startswith(f"PeerLostError [{victim}]")


def test_a_frozen_rank_0_ends_in_a_timeout(spawn):
    (first,) = waiting(spawn, REPORT_ERROR, [0], 3)
    (second,) = waiting(spawn, REPORT_ERROR, [1], 3, COMMLIB_TIMEOUT=6)
    first.send_signal(signal.SIGSTOP)
    assert second.finish().out.startswith("CommTimeoutError [0]")


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_a_wait_that_has_no_timeout(spawn, rank):
    (process,) = waiting(spawn, JOIN, [rank], 2, COMMLIB_TIMEOUT="inf")
    process.send_signal(signal.SIGINT)
    assert process.finish(-signal.SIGINT).last_error_line == "KeyboardInterrupt"


def test_a_wrong_secret_is_told_so_and_the_job_goes_on(spawn):
    first = spawn.by_hand(JOIN, 0, 2, COMMLIB_SECRET="ours")
    other = spawn.by_hand(REPORT_ERROR, 1, 2, COMMLIB_SECRET="theirs")
    assert "wrong secret" in other.finish().out
    spawn.by_hand(JOIN, 1, 2, COMMLIB_SECRET="ours").finish()
    assert first.finish().out == "0 1 127.0.0.1\n"


def test_rank_0_warns_once_of_another_key_file_and_every_message_has_the_command(spawn):
    first = spawn.by_hand(REPORT_ERROR, 0, 3)
    for _ in range(2):
        error = spawn.by_hand(REPORT_ERROR, 1, 3, XDG_CONFIG_HOME=spawn.folder / "own").finish().out
        cause, fix = error.split(". ")
        assert "wrong secret" in cause
        assert "scp -p" in fix
    eventually(lambda: "scp -p" in first.err)
    spawn.by_hand(REPORT_ERROR, 2, 3, COMMLIB_TIMEOUT=1).finish()
    assert first.finish().out.startswith("CommTimeoutError [1]")
    assert "scp -p" in first.out
    assert first.err.count("scp -p") == 1


@pytest.mark.parametrize(
    ("rank", "size", "message"),
    [(1, 3, "both claim RANK=1"), (2, 4, "WORLD_SIZE: rank 2 has 4, and rank 0 has 3")],
)
def test_a_misplaced_rank_is_an_error_on_all(spawn, rank, size, message):
    for process in [
        *waiting(spawn, REPORT_ERROR, [0, 1], 3),
        spawn.by_hand(REPORT_ERROR, rank, size),
    ]:
        assert message in process.finish().out
