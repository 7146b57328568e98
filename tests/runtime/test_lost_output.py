"""Output that cannot be written does not stop a job, and does not pass for a success."""

import errno
import io
import os
import resource
import signal
import subprocess
from contextlib import redirect_stdout

import pytest
from spawning import ANNOUNCE, COMMLIB, DEADLINE, eventually, state_of

import commlib

FIXED_AND_ELASTIC = pytest.mark.parametrize("flags", [[], ["--min-np", "1"]])


@pytest.fixture
def full():
    with open("/dev/full", "wb") as file:
        yield file


@FIXED_AND_ELASTIC
def test_a_full_stdout(spawn, full, flags):
    code = "print('y' * 200_000); print('done', file=sys.stderr)"
    job = spawn.launch(code, 1, *flags, stdout=full).finish(74)
    *earlier, last = job.err.splitlines()
    assert sorted(earlier) == [
        "[0] done",
        "commlib warning: cannot write to stdout: No space left on device. "
        "The job goes on, but output is being lost.",
    ]
    assert last == "commlib: output was lost: cannot write to stdout: No space left on device"


def test_a_full_stderr(spawn, full):
    job = spawn.launch("print('lost', file=sys.stderr); print('kept')", 1, stderr=full)
    assert job.finish(74).out == "[0] kept\n"


def test_a_failing_rank_keeps_its_status_and_the_last_line(spawn, full):
    job = spawn.launch("print('y'); sys.exit(3)", 1, stdout=full).finish(3)
    assert job.err.splitlines()[-2].startswith("commlib: output was lost")
    assert "first failure: rank 0" in job.last_error_line


@FIXED_AND_ELASTIC
def test_a_log_that_takes_only_a_part_of_the_last_write(spawn, flags):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    options = {"preexec_fn": limit, "stdout": subprocess.DEVNULL}
    job = spawn.launch("os.write(1, bytes(1001))", 1, "--output-filename=logs", *flags, **options)
    assert job.finish(74).last_error_line.endswith("write to logs/rank.0/stdout: File too large")


def test_the_log_of_a_rank_on_another_host(site):
    (site.spawn.folder / "logs/rank.0").mkdir(parents=True)
    (site.spawn.folder / "logs/rank.0/stdout").symlink_to("/dev/full")
    job = site.run("-H host1 --output-filename logs", "print('shown')").finish(74)
    assert job.out == "[0] shown\n"
    assert job.last_error_line.endswith("logs/rank.0/stdout: No space left on device")


def test_a_host_that_is_lost_with_the_output_of_a_finished_rank(site):
    # The child keeps the pipes open, so the agent cannot have sent their ends.
    code = """
    import subprocess
    if rank == 0:
        subprocess.Popen(["sleep", "600"])
        os.symlink(str(os.getppid()), "pid1")
        os.symlink(str(os.getpid()), "pid0")
    else:
        wait_for("go")
    """
    job = site.run("-H host1,host0", code)
    rank, agent = site.spawn.pids(2)
    eventually(lambda: not state_of(rank) and len(os.listdir(f"/proc/{agent}/task")) == 1)
    eventually(lambda: state_of(agent) == "S")  # It has reported the exit.
    os.kill(agent, signal.SIGKILL)
    (site.spawn.folder / "go").touch()
    assert job.finish(74).last_error_line.endswith(
        "host1 was lost before all of its output had come"
    )


@FIXED_AND_ELASTIC
def test_a_reader_that_leaves_after_the_ranks(spawn, flags):
    job = spawn.launch(f"print('y' * 100_000); {ANNOUNCE}", 1, *flags, stdout=subprocess.PIPE)
    (pid,) = spawn.pids(1)
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))  # The launcher has reaped it.
    job.stdout.close()
    job.finish(128 + signal.SIGPIPE)


@pytest.mark.parametrize("options", [{}, {"min_np": 1}])
def test_run_raises_and_keeps_the_results(options):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with redirect_stdout(Full()), pytest.raises(OSError, match="quota exceeded") as caught:
        commlib.run(lambda: print("lost") or 7, 1, timeout=DEADLINE, **options)
    assert caught.value.results == [7]


def test_a_report_that_cannot_be_written_is_one_line(spawn, full):
    job = spawn.start([*COMMLIB, "status", "--json"], stdout=full)
    assert job.wait(DEADLINE) != 0
    assert job.err.startswith("commlib: [Errno 28] No space left on device")
