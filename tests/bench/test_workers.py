"""Ranks that stay alive between turns, with a small program in place of training."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from commlib.bench.candidates import commlib_launcher
from commlib.bench.train.worker.protocol import WorkerSpec
from commlib.bench.train.workers import Workers, WorkersError

RANK = """
import os, sys, time
from pathlib import Path
from commlib_bench.train.worker.serving import serve

class Rank:
    rank = int(os.environ["RANK"])

    def run(self, code):
        return eval(code)

serve(Path(sys.argv[1]), Rank)
"""

KILLED_BENCHMARK = """
import os, runpy, sys
workers = runpy.run_path(sys.argv[1])["start"](polls=True)
print(*workers.ask("run", code="os.getpid()"), flush=True)
sys.stdin.read()
"""


def start(polls=False):
    command = [*commlib_launcher(2), sys.executable, "-c", RANK]
    return Workers(WorkerSpec("none", {}, 2, "cpu", 1, 1), command, {}, 60, polls)


def await_state(pids, wanted):
    def state(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        except (FileNotFoundError, ProcessLookupError):
            return "X"

    deadline = time.monotonic() + 60
    while not all(state(pid) in wanted for pid in pids):
        assert time.monotonic() < deadline, [state(pid) for pid in pids]
        time.sleep(0.01)


def test_ranks_that_poll_are_stopped_between_turns():
    with contextlib.closing(start(polls=True)) as workers:
        pids = workers.ask("run", code="os.getpid()")
        await_state(pids, "T")
        assert sorted(workers.ask("run", code="self.rank")) == [0, 1]
        await_state(pids, "T")
    await_state(pids, "XZ")


def test_stopped_ranks_end_when_the_benchmark_is_killed(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", KILLED_BENCHMARK, __file__],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as benchmark:
        pids = [int(pid) for pid in benchmark.stdout.readline().split()]
        assert len(pids) == 2
        await_state(pids, "T")
        benchmark.send_signal(signal.SIGKILL)
    await_state(pids, "XZ")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / self.rank", "ZeroDivisionError"),
        ("self.rank and os._exit(7)", "exit status 7"),
        ("self.rank and time.sleep(100)", "no result in 0.1 s"),
    ],
)
def test_one_rank_s_failure_is_reported_and_all_end(code, message):
    with contextlib.closing(start()) as workers:
        pids = workers.ask("run", code="os.getpid()")
        if "sleep" in code:
            workers.timeout = 0.1
        with pytest.raises(WorkersError, match=message):
            workers.ask("run", code=code)
    await_state(pids, "XZ")
