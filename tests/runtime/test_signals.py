"""Signals to the launcher, and that no process outlives a job."""

import os
import signal
import time

import pytest
from spawning import ANNOUNCE, COMMLIB, eventually, python, state_of

STUBBORN = f"signal.signal(signal.SIGTERM, signal.SIG_IGN); {ANNOUNCE}; time.sleep(600)"


def behind(wrapper, code):
    # The last command keeps the shell from replacing itself with the rank.
    return [*COMMLIB, "run", "-n", "2", "sh", "-c", f'{wrapper} "$@"; exit', "sh", *python(code)]


@pytest.mark.parametrize("wrapper", ["", "timeout 600", "setsid"])
def test_a_killed_launcher_leaves_no_rank(spawn, wrapper):
    job = spawn.start(behind(wrapper, STUBBORN), start_new_session=True)
    pids = spawn.pids(2)
    os.killpg(job.pid, signal.SIGKILL)
    eventually(lambda: not any(map(state_of, pids)))


def test_a_launcher_killed_while_it_starts_ranks_leaves_none(spawn):
    script = 'ln -s $$ "pid$RANK"; exec sleep 600'
    job = spawn.start([*COMMLIB, "run", "-n", "64", "sh", "-c", script])
    spawn.pids(1)
    job.kill()
    time.sleep(0.5)
    pids = [int(os.readlink(link)) for link in spawn.folder.glob("pid*")]
    eventually(lambda: not any(map(state_of, pids)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_rank_behind_a_wrapper_gets_the_signal_and_time_to_act(spawn, number):
    code = f"""
    def save(number, _):
        time.sleep(0.3)
        print("saved after", number)
        sys.exit()
    signal.signal({number}, save)
    {ANNOUNCE}
    time.sleep(600)
    """
    job = spawn.start(behind("", code))
    spawn.pids(2)
    job.send_signal(number)
    assert job.finish(128 + number).lines == [f"[{rank}] saved after {number}" for rank in (0, 1)]


def test_ranks_are_killed_after_the_grace_period(spawn):
    job = spawn.launch(STUBBORN, 2, "--grace", "0.3")
    pids = spawn.pids(2)
    start = time.monotonic()
    job.terminate()
    job.finish(128 + signal.SIGTERM)
    assert time.monotonic() - start > 0.3
    assert not any(map(state_of, pids))


def test_a_second_signal_kills_at_once(spawn):
    job = spawn.launch(STUBBORN, 2, "--grace", "inf")
    pids = spawn.pids(2)
    job.terminate()
    time.sleep(0.6)
    assert all(map(state_of, pids))
    job.terminate()
    job.finish(128 + signal.SIGTERM)
    assert not any(map(state_of, pids))


def test_sigusr1_is_passed_on_and_the_job_goes_on(spawn):
    job = spawn.launch(f"""
    signal.signal(signal.SIGUSR1, lambda *_: Path(f"saved{{rank}}").touch())
    {ANNOUNCE}
    wait_for(f"saved{{rank}}")
    """)
    spawn.pids(2)
    job.send_signal(signal.SIGUSR1)
    assert job.finish().err == ""


def test_ctrl_z_suspends_the_ranks_too(spawn):
    job = spawn.launch(f"{ANNOUNCE}; wait_for('done')", process_group=0)
    pids = [job.pid, *spawn.pids(2)]
    job.send_signal(signal.SIGTSTP)
    eventually(lambda: all(state_of(pid) == "T" for pid in pids))
    (spawn.folder / "done").touch()
    job.send_signal(signal.SIGCONT)
    job.finish()


def test_ignored_signals_stay_ignored_but_statuses_are_not_lost(spawn):
    def ignore():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    job = spawn.launch(f"{ANNOUNCE}; wait_for('done'); sys.exit(9)", 1, preexec_fn=ignore)
    spawn.pids(1)
    job.send_signal(signal.SIGHUP)
    (spawn.folder / "done").touch()
    assert "exited with status 9" in job.finish(9).last_error_line


def test_what_a_rank_leaves_running_ends_with_the_job(spawn):
    script = 'sleep 600 & ln -s $! "pid$RANK"'
    spawn.start([*COMMLIB, "run", "-n", "2", "sh", "-c", script]).finish()
    assert not any(map(state_of, spawn.pids(2)))
