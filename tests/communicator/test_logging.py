"""The core's diagnostics reach the "commlib" logger or stderr, exactly once."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from harness import DEADLINE, wait_until

import commlib
from commlib._util import log

STALL = "still waiting for rank 1 in collective #1 (barrier)"
STARTED = "1 ranks, 1 on this host"
CORE_LINE = f"commlib info (rank 0): {STARTED}"


def stderr_of(program, level=""):
    """Run `program` outside any job, with COMMLIB_LOG_LEVEL=`level`."""
    prelude = "import logging, os, commlib\nlogger = logging.getLogger('commlib')\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + program],
        env=os.environ | {"COMMLIB_LOG_LEVEL": level},
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


class Collector(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)

    def messages(self):
        return "\n".join(record.getMessage() for record in self.records)


def collect(name="commlib"):
    logging.getLogger(name).addHandler(collector := Collector())
    return collector


def on_one_rank(new_job, body):
    job = new_job(1)
    job.run(body, connect=False)
    return job.stderr(0)


@pytest.mark.parametrize("name", ["commlib", ""])
def test_a_handler_gets_a_stall_warning_while_the_call_waits(new_job, name):
    def body(comm):
        if comm.rank == 0:
            collector = collect(name)
            request = comm.ibarrier()
            wait_until(lambda: collector.records)
            comm.send(np.zeros(1), 1)
            request.wait()
            [record] = collector.records
            assert (record.name, record.levelname, record.rank) == ("commlib", "WARNING", 0)
            assert record.getMessage().startswith(STALL)
        else:
            comm.recv(np.zeros(1), 0)
            comm.barrier()

    job = new_job(2)
    job.run(lambda comm: None, stall_warning=3)
    job.run(body, stall_warning=3)
    assert STALL not in job.stderr(0)


@pytest.mark.parametrize("holder", ["the caller", "another thread"])
def test_a_stall_warning_is_printed_once_while_the_gil_is_held(new_job, tmp_path, holder):
    fifo = tmp_path / "release"
    os.mkfifo(fifo)

    def body(comm):
        collector, descriptor = collect(), os.open(fifo, os.O_RDWR)

        def hold_the_gil():
            ctypes.PyDLL(None).read(descriptor, ctypes.create_string_buffer(1), 1)

        if holder == "the caller":
            request = comm.ibarrier()
            hold_the_gil()
            request.wait()
        else:  # The main thread then gets stuck in its check for signals.
            threading.Thread(
                target=lambda: (wait_until(lambda: comm._callers), hold_the_gil())
            ).start()
            comm.barrier()
        assert STALL not in collector.messages()

    job = new_job(2)
    job.run(lambda comm: None, stall_warning=3)
    job.start(body, [0], stall_warning=3)
    wait_until(lambda: STALL in job.stderr(0))
    fifo.write_bytes(b"x")
    job.start(lambda comm: comm.barrier(), [1], stall_warning=3)
    job.results()
    assert job.stderr(0).count(f"commlib warning (rank 0): {STALL}") == 1


def test_a_handler_that_hangs_does_not_hide_later_records(new_job):
    def body(_):
        class Hanging(logging.Handler):
            def handle(self, record):
                threading.Event().wait()

        log.logger.addHandler(Hanging())
        for _ in range(2):
            commlib.init(log_level="info")

    assert on_one_rank(new_job, body).count(CORE_LINE) == 1


def test_a_record_is_out_before_the_call_returns():
    assert stderr_of("commlib.init(log_level='info'); os._exit(0)").count(CORE_LINE) == 1


def test_the_variable_applies_to_the_core_and_to_python():
    lines = stderr_of(
        "commlib.init(); logger.info('ours'); logger.debug('no')", "INFO"
    ).splitlines()
    assert lines[0].startswith(CORE_LINE)
    assert lines[1:] == ["commlib info: ours"]


def test_the_level_error_silences_warnings(new_job):
    def body(comm):
        log.logger.warning("from Python")
        with pytest.raises(commlib.StillPendingError):
            comm.irecv(np.zeros(1), 0).wait(1)

    for level, count in [("warning", 2), ("error", 0)]:
        job = new_job(1)
        job.run(body, stall_warning=0.01, log_level=level)
        job.run(lambda comm: comm.close(), stall_warning=0.01, log_level=level)
        assert job.stderr(0).count("commlib warning") == count


def test_by_default_init_prints_nothing_and_starts_no_thread(new_job):
    def body(_):
        before = len(os.listdir("/proc/self/task")), threading.active_count()
        commlib.init()
        assert (len(os.listdir("/proc/self/task")), threading.active_count()) == before

    assert on_one_rank(new_job, body) == ""


@pytest.mark.parametrize("name", ["commlib", ""])
def test_a_level_that_the_program_sets_after_init_reaches_the_core(new_job, name):
    def body(comm):
        comm.barrier()
        if comm.rank == 0:
            collector = collect()
            logging.getLogger(name).setLevel(logging.DEBUG)
            comm.send(np.zeros(1), 1)
            with pytest.raises(commlib.PeerLostError):
                comm.barrier()
            comm.close()
            assert "member 1 is lost" in collector.messages()
        else:
            comm.recv(np.zeros(1), 0)
            os.kill(os.getpid(), signal.SIGKILL)

    job = new_job(2)
    job.start(body)
    job.results([0])


def test_the_programs_own_level_wins_over_the_setting(new_job):
    def body(_):
        log.logger.setLevel(logging.DEBUG)
        commlib.init(log_level="error")

    assert on_one_rank(new_job, body).count(CORE_LINE) == 1


@pytest.mark.parametrize(
    ("handler", "root_level", "setting", "expected"),
    [
        ("stream", "WARNING", "info", ["root"]),
        ("stream", "INFO", None, ["root"]),
        ("stream", "INFO", "warning", []),
        ("null", "WARNING", "info", ["commlib"]),
        ("errors only", "WARNING", "info", ["commlib"]),
        ("errors only", "INFO", None, []),
    ],
)
def test_a_root_handler_from_another_library(new_job, handler, root_level, setting, expected):
    def body(_):
        added = logging.NullHandler() if handler == "null" else logging.StreamHandler()
        added.setLevel("ERROR" if handler == "errors only" else "NOTSET")
        logging.basicConfig(handlers=[added], level=root_level, format="root %(message)s")
        commlib.init(log_level=setting)

    assert [line.split()[0] for line in on_one_rank(new_job, body).splitlines()] == expected


def test_records_at_exit():
    program = """
import atexit, numpy
atexit.register(lambda: commlib.init())  # This runs after commlib's own exit handler.
logging.basicConfig(format="root %(message)s")
comm = commlib.init()
comm.send(numpy.zeros(2), 0)
request = comm.irecv(numpy.zeros(1), 0)
while not request.done(): pass
del request
"""
    first, dropped, _, last = stderr_of(program, "info").splitlines()
    assert first.startswith(f"root {STARTED}")
    assert dropped.startswith("root a request that nobody waited for failed")
    assert last.startswith(CORE_LINE)


def test_a_forked_child_logs_its_own_records_and_not_its_parents():
    program = """
import threading, warnings
warnings.simplefilter("ignore")
parent, release = os.getpid(), threading.Event()
def blocking_filter(record):
    return os.getpid() != parent or release.wait()
logger.addFilter(blocking_filter)
logger.setLevel("INFO")
commlib.init()  # The thread that forwards this record stays inside the filter.
comm = commlib.init(log_level="error")
logger.setLevel("WARNING")
import numpy
comm.send(numpy.zeros(2), 0)
comm.irecv(numpy.zeros(1), 0)  # Its warning is queued at the fork.
if not (child := os.fork()):
    logging.basicConfig(format="child %(message)s")
    logger.setLevel("INFO")
    commlib.init()
    os._exit(0)
os.waitpid(child, 0)
release.set()
"""
    text = stderr_of(program)
    assert text.count(f"child {STARTED}") == text.count("child ") == 1
    assert text.count(CORE_LINE) == 2
    assert text.count("a request that nobody waited for failed") == 1
