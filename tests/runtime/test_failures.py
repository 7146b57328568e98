"""The launcher's last line names the failure that caused the others."""

import re
import signal
import socket
import time
from pathlib import Path

import pytest
import spawning
from spawning import ANNOUNCE, eventually, state_of

from commlib.runtime.failures import SETTLE_SECONDS

# So that a rank that is slow to start does not miss the seconds after a failure.
ALL_STARTED = "Path(f'up{rank}').touch(); [wait_for(f'up{r}') for r in range(3)]"


def test_an_exception_before_init_is_named(spawn):
    code = f"{ALL_STARTED}\nif rank == 1: import no_such_module\njoin(Settings.load())"
    job = spawn.launch(code, 3).finish(1)
    assert job.err.splitlines()[-2] == "commlib: ranks 0, 2 failed later"
    assert job.last_error_line.startswith(
        f"commlib: first failure: rank 1 on {socket.gethostname()}"
    )
    assert job.last_error_line.endswith("ModuleNotFoundError: No module named 'no_such_module'")


@pytest.mark.parametrize(
    ("fate", "status", "words"),
    [
        ("raise KeyError('label')", 1, "KeyError: 'label'"),
        ("sys.exit(7)", 7, "exited with status 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "killed by SIGKILL"),
    ],
)
def test_the_cause_is_named_even_if_it_exits_last(spawn, fate, status, words):
    job = spawn.launch(
        f"""
        group = join(Settings.load())
        if rank == 2:
            group.close()
            time.sleep(0.5)
            {fate}
        try:
            group.allgather(b"")
        except PeerLostError as error:
            raise RuntimeError("training failed") from error
        """,
        3,
    )
    assert "first failure: rank 2" in job.finish(status).last_error_line
    assert words in job.last_error_line


def test_a_lost_rank_gets_longer_to_exit(spawn):
    job = spawn.launch(
        f"""
    with join(Settings.load()) as group:
        if rank == 0:
            group.allgather(b"")
    time.sleep({SETTLE_SECONDS + 0.5})
    sys.exit(7)
    """,
        2,
        "--grace",
        "inf",
    )
    assert "first failure: rank 1" in job.finish(7).last_error_line


def test_a_cause_that_hangs_in_its_exit_is_still_named(spawn):
    code = """
    import atexit
    if rank == 1:
        atexit.register(time.sleep, 60)
    with join(Settings.load()) as group:
        assert rank == 0, "bad batch"
        group.allgather(b"")
    """
    job = spawn.launch(code, 2, "--grace", "0.1").finish(1)
    assert "first failure: rank 1" in job.last_error_line
    assert job.last_error_line.endswith("AssertionError: bad batch")


def test_a_rank_that_is_lost_but_still_runs_is_named(spawn):
    code = """
    with join(Settings.load()) as group:
        if rank == 0:
            group.allgather(b"")
    time.sleep(600)
    """
    words = spawn.launch(code, 2, "--grace", "0.1").finish(1).last_error_line
    assert "first failure: rank 1" in words
    assert "was still running when rank 0 lost it: PeerLostError" in words


def test_every_line_of_a_long_error_is_marked_as_the_launchers(spawn):
    job = spawn.launch("join(Settings.load()); raise ValueError('one\\ntwo')", 2).finish(1)
    headline, detail = job.err.splitlines()[-2:]
    assert headline.startswith("commlib: first failure: rank")
    assert (headline[-15:], detail) == ("ValueError: one", "commlib:   two")


def test_ranks_that_do_not_notice_are_stopped(spawn):
    code = f"{ANNOUNCE}; {ALL_STARTED}\nsys.exit(3) if rank == 1 else time.sleep(600)"
    job = spawn.launch(code, 3).finish(3)
    assert job.err.splitlines()[0] == "commlib: stopped ranks 0, 2"
    assert not any(map(state_of, spawn.pids(3)))


def test_ranks_that_are_stopped_get_sigterm_and_time_to_act(spawn):
    job = spawn.launch(
        """
    if rank == 0:
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), print("saved"), sys.exit(5)))
        Path("ready").touch()
        time.sleep(600)
    wait_for("ready")
    sys.exit(3)
    """,
        2,
        "--grace",
        "inf",
    )
    assert job.finish(3).out == "[0] saved\n"
    assert job.err.splitlines()[0] == "commlib: stopped rank 0"


@pytest.mark.parametrize("order", ["time.sleep(0.5 * rank)", "time.sleep(0.5 * (1 - rank))"])
def test_a_clean_exit_before_init_fails_the_others_within_a_second(spawn, order):
    job = spawn.launch(f"""
    sys.path.append({str(Path(spawning.__file__).parent)!r})
    from spawning import load_adjusted_time as now
    {order}
    if rank == 1:
        Path("left").write_text(str(now()))
        sys.exit(0)
    arrived = now()
    try:
        join(Settings.load())
    except PeerLostError as error:
        print(error.ranks, now() - max(arrived, float(Path("left").read_text())) < 1)
        raise
    """)
    assert job.finish(1).out == "[0] [1] True\n"
    assert "PeerLostError: rank 1 exited" in job.last_error_line


def test_init_works_again_after_failing_on_one_rank(spawn):
    job = spawn.launch("""
    if rank == 0:
        try:
            join(Settings.load(timeout=4))
        except CommTimeoutError as error:
            Path("failed").write_text(str(error.ranks))
    wait_for("failed")
    with join(Settings.load()) as group:
        print(group.allgather(b"")[0] == b"", Path("failed").read_text())
    """)
    assert job.finish().lines == ["[0] True [1]", "[1] True [1]"]


@pytest.mark.parametrize(
    "closing", ["comm = commlib.init()\nif True:", "with commlib.init() as comm:"]
)
@pytest.mark.parametrize(
    ("fate", "status"),
    [("raise KeyError", 1), ("sys.exit(7)", 7), ("signal.raise_signal(9)", 128 + signal.SIGKILL)],
)
def test_with_a_real_communicator(spawn, closing, fate, status):
    code = f"""
import commlib
{closing}
    comm.barrier()
    if rank == 2:
        {fate}
    comm.barrier()
"""
    job = spawn.launch(code, 3).finish(status)
    assert "first failure: rank 2" in job.last_error_line
    for survivor in (0, 1):
        assert any(
            line.startswith(f"[{survivor}]") and "PeerLostError" in line
            for line in job.err.splitlines()
        )


def test_a_survivor_that_catches_the_error_of_init_and_exits_is_not_blamed(spawn):
    job = spawn.launch("""
    with join(Settings.load()) as group:
        if rank == 0:
            try:
                group.allgather(b"")
            except PeerLostError:
                sys.exit(1)
    time.sleep(0.5)
    sys.exit(7)
    """)
    assert "first failure: rank 1" in job.finish(7).last_error_line


CATCHES = """
import commlib
with commlib.init() as comm:
    if rank == 0:
        try:
            comm.barrier()
        except PeerLostError:
            {}(1)
"""


@pytest.mark.parametrize("flags", [[], ["--min-np", "2"]])
@pytest.mark.parametrize("exit", ["sys.exit", "os._exit"])
def test_a_survivor_that_catches_the_error_of_a_call_and_exits_is_not_blamed(spawn, exit, flags):
    code = CATCHES.format(f"{ANNOUNCE}; {exit}") + "wait_for('go'); sys.exit(7)"
    job = spawn.launch(code, 2, "--grace", "inf", *flags)
    (survivor,) = spawn.pids(1)
    eventually(lambda: not state_of(survivor))
    time.sleep(0.5)
    (spawn.folder / "go").touch()
    assert re.search(r"first failure: .*rank 1\b", job.finish(7).last_error_line)


def test_a_running_rank_is_named_though_the_survivor_caught_the_error(spawn):
    job = spawn.launch(CATCHES.format("sys.exit") + "time.sleep(600)", 2, "--grace", "0.1")
    line = job.finish(1).last_error_line
    assert re.search("first failure: rank 1 .* was still running when rank 0 lost it", line)


MISMATCH = """
import commlib, numpy as np
comm = commlib.init()
def disagree(comm):
    comm.allreduce(np.ones(1 + rank))
"""


@pytest.mark.parametrize(
    "ending",
    [
        "    pass\nraise KeyError('label')",
        "    raise KeyError('label')",
        "    pass\nif rank: raise KeyError('label')\ncomm.barrier()",
    ],
)
def test_a_mismatch_that_was_handled_is_not_blamed(spawn, ending):
    job = spawn.launch(f"{MISMATCH}try:\n    disagree(comm)\nexcept MismatchError:\n{ending}")
    assert job.finish(1).last_error_line.endswith("KeyError: 'label'")
    assert "refused" not in job.err
    assert "collective #1" not in "".join(re.findall("^commlib: .*", job.err, re.MULTILINE))


def test_only_the_error_that_ended_the_job_is_shown(spawn):
    code = """
group = comm.split(0)
try:
    group.close() if rank else group.barrier()
except PeerLostError:
    time.sleep(0.01)
comm.barrier()
time.sleep(0.01)
comm.barrier()
disagree(comm)
"""
    job = spawn.launch(MISMATCH + code).finish(1)
    assert "commlib:   rank 1  was refused" in job.err
    assert "the group of" not in job.err
