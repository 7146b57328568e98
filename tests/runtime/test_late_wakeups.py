"""A process that is not running at its deadline looks at what has arrived before it gives up."""

import os
import signal
import socket
import sys
import time

import pytest
from spawning import ANNOUNCE, PRELUDE, eventually, python, state_of

from commlib._util import deadline as clock
from commlib.rendezvous.schedulers import pmi
from commlib.rendezvous.schedulers.bootstrap import Bootstrap
from commlib.settings import Settings


@pytest.fixture
def deschedule(monkeypatch):
    """Moves the clock on, as if the process had not run for that long."""
    lost = []
    now = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + sum(lost))
    return lost.append


def test_a_wait_ends_after_one_more_look(deschedule):
    deadline = clock.Deadline(5)
    deschedule(3600)
    assert not deadline.expired
    deschedule(1)
    assert deadline.expired


def test_rank_0_is_not_blamed_for_a_word_that_it_posted_in_time(deschedule):
    class Board:
        rank, size, word = 1, 2, None

        def post(self, word):
            pass

        def read(self, rank):
            word, self.word = self.word, "nonsense"
            deschedule(10)
            return word

    with pytest.raises(RuntimeError, match="what rank 0 posted is malformed"):
        Bootstrap(Board(), one_host=True).join(Settings(timeout=5, log_level="error"))


def test_a_pmi_server_is_not_blamed_for_an_answer_that_has_come(monkeypatch, deschedule):
    start = clock.Deadline.__init__

    def start_and_lose_the_processor(*arguments):
        start(*arguments)
        deschedule(3600)

    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.set_inheritable(True)
        for name, value in {"PMI_FD": ours.fileno(), "PMI_RANK": 1, "PMI_SIZE": 2}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(clock.Deadline, "__init__", start_and_lose_the_processor)
        theirs.sendall(b"cmd=response_to_init rc=1\n")
        with pytest.raises(RuntimeError, match="it refused init"):
            pmi.Client()


@pytest.mark.parametrize("options", ["", "min_np=1"])
def test_a_job_that_ended_in_time_has_not_timed_out(spawn, options):
    rank = [sys.executable, "-c", f"{PRELUDE}{ANNOUNCE}; wait_for('go')"]
    launcher = spawn.start(
        python(f"""
        from commlib.launch import launch
        # The hour passes while this process is stopped.
        now = time.monotonic
        time.monotonic = lambda: now() + 3600 * Path("late").exists()
        sys.exit(launch({rank!r}, 2, timeout=60, {options}))
        """)
    )
    pids = spawn.pids(2)
    os.kill(launcher.pid, signal.SIGSTOP)
    eventually(lambda: state_of(launcher.pid) == "T")
    (spawn.folder / "go").touch()
    eventually(lambda: not any(map(state_of, pids)))
    (spawn.folder / "late").touch()
    os.kill(launcher.pid, signal.SIGCONT)
    assert launcher.finish().err == ""
