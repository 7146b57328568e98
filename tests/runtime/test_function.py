"""`commlib.run`. Functions are local, so that they are pickled by value as a notebook's are."""

import contextlib
import gc
import io
import logging
import os
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from spawning import ANNOUNCE, DEADLINE, PRELUDE, python, state_of

from commlib.errors import CommTimeoutError
from commlib.launch import RankError, launch, run


def test_arguments_go_out_and_results_come_back_in_rank_order():
    def describe(prefix, *, suffix):
        return prefix + os.environ["RANK"] + os.environ["EXTRA"] + suffix

    results = run(
        describe, 3, args=["<"], kwargs={"suffix": ">"}, env={"EXTRA": "!"}, timeout=DEADLINE
    )
    assert results == ["<0!>", "<1!>", "<2!>"]


def test_large_values_pass_and_nothing_leaks():
    before = os.listdir("/proc/self/fd"), threading.active_count(), os.sched_getaffinity(0)
    data = os.urandom(20_000_000)
    assert run(lambda: data[::-1], 2, timeout=DEADLINE) == [data[::-1]] * 2
    assert (
        os.listdir("/proc/self/fd"),
        threading.active_count(),
        os.sched_getaffinity(0),
    ) == before


def test_results_are_not_in_memory_twice():
    size = 10_000_000
    tracemalloc.start()
    try:
        assert list(map(len, run(bytes, 4, args=[size], timeout=DEADLINE))) == [size] * 4
        assert tracemalloc.get_traced_memory()[1] < 7 * size
    finally:
        tracemalloc.stop()


def test_the_pickled_arguments_are_freed_before_the_results_are_loaded():
    size = 10_000_000
    data = bytes(size)
    gc.disable()
    tracemalloc.start()
    try:
        assert len(run(lambda data: bytearray(data), 1, args=[data], timeout=DEADLINE)[0]) == size
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert left < size / 2
    assert peak < 2.75 * size


def test_two_jobs_at_once_from_threads_with_real_communicators():
    def ranks(job):
        import commlib

        with commlib.init() as comm:
            return comm.allgather_object((job, comm.rank))

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda job: run(ranks, 2, args=[job], timeout=DEADLINE), "ab"))
    assert results == [[[(job, 0), (job, 1)]] * 2 for job in "ab"]


def test_output_reaches_a_replaced_stdout():
    with contextlib.redirect_stdout(io.StringIO()) as notebook:
        run(lambda: os.write(1, "é".encode() + b"\xff\n"), 2, timeout=DEADLINE)
    assert sorted(notebook.getvalue().splitlines()) == ["[0] é\ufffd", "[1] é\ufffd"]


def test_the_first_exception_comes_back_with_its_rank_and_traceback():
    def train():
        from commlib.rendezvous import join
        from commlib.settings import Settings

        with join(Settings.load()) as group:
            if group.rank == 1:
                raise KeyError("label")
            group.allgather(b"")

    with pytest.raises(RankError, match=r"(?s)^rank 1 .*in train.*KeyError: 'label'$") as caught:
        run(train, 3, timeout=DEADLINE)
    assert caught.value.rank == 1
    assert repr(caught.value.__cause__) == "KeyError('label')"


def test_an_exception_that_cannot_be_unpickled_keeps_its_traceback():
    def fail():
        class AwkwardError(Exception):
            def __init__(self, first, second):
                super().__init__(first + second)

        raise AwkwardError("a", "b")

    with pytest.raises(RankError) as caught:
        run(fail, 1, timeout=DEADLINE)
    assert caught.value.traceback.endswith("AwkwardError: ab\n")


@pytest.mark.parametrize(
    ("fn", "message", "status"),
    [
        (lambda: signal.raise_signal(signal.SIGKILL), "killed by SIGKILL", 137),
        (lambda: sys.exit(3), "exited with status 3", 3),
        (lambda: sys.exit(0), "before its function returned", 0),
        (lambda: [bytes(10**6), threading.Lock()], "cannot pickle", 1),
    ],
)
def test_other_ways_not_to_return(fn, message, status):
    with pytest.raises(RankError, match=message) as caught:
        run(fn, 1, timeout=DEADLINE)
    assert caught.value.status == status


def test_a_jobs_log_level_holds_for_its_driver_and_ends_with_it(caplog):
    before = logging.getLogger("commlib").level
    for level in ("error", "warning"):
        assert launch(["false"], 1, min_np=1, env={"COMMLIB_LOG_LEVEL": level}) == 1
        assert ("exited with status 1" in caplog.text) == (level == "warning")
        assert logging.getLogger("commlib").level == before


def test_a_timeout_stops_the_job():
    with pytest.raises(CommTimeoutError) as caught:
        run(lambda: time.sleep(600), 2, timeout=0.2)
    assert caught.value.ranks == [0, 1]
    assert launch(["sleep", "600"], 2, timeout=0.1) == 124


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: run(print, 0), ValueError, "n must be"),
        (lambda: run(print, 2.0), TypeError, "n must be"),
        (lambda: run(2, print), TypeError, "fn must be"),
        (lambda: run(print, 1, timeout=0), ValueError, "timeout must be"),
        (lambda: run(print, 1, env={"A": 1}), TypeError, "env must"),
        (lambda: run(print, 1, args=[threading.Lock()]), TypeError, "cannot be sent"),
        (lambda: launch("echo hi", 1), TypeError, "list of arguments"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_unguarded_script_with_its_own_classes_and_modules(spawn):
    project = spawn.folder / "project"
    project.mkdir()
    (project / "sibling.py").write_text("def double(x): return 2 * x")
    (project / "script.py").write_text(f"""{PRELUDE}
import commlib, sibling
class Box:
    def __init__(self): self.value = sibling.double(int(os.environ["RANK"]))
print("once")
print([(type(box) is Box, box.value) for box in commlib.run(Box, 2)])
""")
    job = spawn.start([sys.executable, "project/script.py"])
    assert job.finish().out == "once\n[(True, 0), (True, 2)]\n"


def test_ctrl_c_stops_the_ranks_and_then_the_caller(spawn):
    code = f"""
    from commlib.launch import run
    def sleep():
        rank = os.environ["RANK"]
        {ANNOUNCE}
        time.sleep(600)
    try:
        run(sleep, 2)
    except KeyboardInterrupt:
        print("interrupted")
    """
    caller = spawn.start(python(code))
    pids = spawn.pids(2)
    caller.send_signal(signal.SIGINT)
    assert caller.finish().out == "interrupted\n"
    assert not any(map(state_of, pids))
