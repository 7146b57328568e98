"""Workers that stay alive between calls, with a small program in place of a benchmark."""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from commlib.bench.candidates import Candidate, Setting, commlib_run
from commlib.bench.plan import Plan
from commlib.bench.workers import LaunchedWorkers, WorkersError

PROGRAM = """
import os, sys, time

class Rank:
    def __init__(self, spec):
        globals().update(spec=spec)
        self.rank = int(os.environ["RANK"])

    def run(self, code):
        return eval(code)
"""

KILLED_HARNESS = """
import runpy, sys
with runpy.run_path(sys.argv[1])["started"](sys.argv[2], polls=True) as run:
    print(run("spec.store")[0], *run("os.getpid()"), flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def started(folder, polls=False, launcher=None):
    """Yield a function that evaluates code on two ranks."""
    Path(folder, "evaluating.py").write_text(PROGRAM)
    plan, candidate = Plan(), Candidate("any", program="evaluating", polls=polls)
    setting = Setting("any", launcher or commlib_run(plan), {"PYTHONPATH": str(folder)})
    workers = LaunchedWorkers(plan, candidate, setting)

    def run(code, timeout=120):
        results = workers.call("run", timeout, code=code)
        workers.pause()
        return results

    try:
        yield run
    finally:
        workers.close(failed=True)


def await_state(pids, wanted):
    def state(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except (FileNotFoundError, ProcessLookupError):
            return "X"

    deadline = time.monotonic() + 120
    while not all(state(pid) in wanted for pid in pids):
        assert time.monotonic() < deadline, [state(pid) for pid in pids]
        time.sleep(0.01)


def test_a_worker_imports_neither_commlib_nor_a_module_beside_its_script(tmp_path):
    code = "'commlib' in sys.modules or any(path.endswith('commlib/bench') for path in sys.path)"
    with started(tmp_path) as run:
        assert run(code) == [False, False]


def test_the_temporary_folder_may_be_too_long_for_a_socket(tmp_path, monkeypatch):
    (folder := tmp_path / ("x" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with started(tmp_path) as run:
        assert sorted(run("self.rank")) == [0, 1]


def test_workers_that_poll_are_stopped_between_calls(tmp_path):
    with started(tmp_path, polls=True) as run:
        pids = run("os.getpid()")
        await_state(pids, "T")
        # Calls that follow at once may arrive just before a worker stops.
        assert [sorted(run("self.rank")) for _ in range(5)] == [[0, 1]] * 5
        await_state(pids, "T")
    await_state(pids, "XZ")


def test_stopped_workers_end_when_the_harness_is_killed(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", KILLED_HARNESS, __file__, tmp_path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as harness:
        store, *pids = harness.stdout.readline().decode().split()
        assert len(pids) == 2
        await_state(pids, "T")
        harness.send_signal(signal.SIGKILL)
    await_state(pids, "XZ")
    shutil.rmtree(Path(store.removeprefix("file://")).parent)  # The killed harness could not.


@pytest.mark.parametrize(
    ("code", "timeout", "message"),
    [
        ("1 / self.rank", 120, "ZeroDivisionError"),
        ("self.rank and os._exit(7)", 120, "exit status 7"),
        ("self.rank and time.sleep(1000)", 0.1, "no result in 0.1 s"),
    ],
)
def test_one_rank_s_failure_is_reported_and_all_end(tmp_path, code, timeout, message):
    with started(tmp_path) as run:
        pids = run("os.getpid()")
        with pytest.raises(WorkersError, match=message):
            run(code, timeout)
    await_state(pids, "XZ")


def test_a_launcher_that_fails_is_quoted(tmp_path):
    launcher = ["sh", "-c", "echo no slots; echo -----; exit 3"]
    with (
        pytest.raises(WorkersError, match=r"^exit status 3: no slots$"),
        started(tmp_path, launcher=launcher),
    ):
        pass
