"""Starting and ending, settings, the timeline, and ranks that stall or die."""

import json
import os
import signal
import subprocess

import numpy as np
import pytest
from harness import SHORT_TIMEOUT, wait_until
from interrupts import interrupt_inside
from spawning import DEADLINE, python

import commlib
from commlib.training import basics, collectives
from commlib.training.options import EngineOptions
from commlib.training.requirements import require


def total(name=None):
    return collectives.allreduce([np.ones(2)], op=basics.Sum, name=name)


def test_init_twice_and_again_after_shutdown(new_job):
    def check(rank):
        pair = basics.ProcessSet([0, 2])
        for _ in range(2):
            for call in (basics.rank, total):
                with pytest.raises(ValueError, match="call init"):
                    call()
            basics.init(process_sets=[pair])
            basics.init()
            assert (pair.process_set_id, total().wait()[0][0]) == (1, 3)
            left = total(f"only on {rank}").in_background()
            basics.barrier()
            basics.shutdown()
            with pytest.raises(commlib.CommError):
                left.wait()
            assert not basics.is_initialized()
        basics.init([1] if rank == 1 else [2, 0])
        return basics.rank(), basics.size(), total().wait()[0][0]

    assert new_job(3).run(check, connect=False) == [(1, 2, 2), (0, 1, 1), (0, 2, 2)]


def start(**variables):
    os.environ.pop("COMMLIB_TIMEOUT")
    os.environ.update(variables)
    basics.init()


@pytest.mark.parametrize("late_rank", ["is busy", "waits for another tensor"])
def test_a_stall_names_the_tensor_and_the_ranks_that_are_still_missing(
    new_job, tmp_path, late_rank
):
    def stall(rank):
        start(HOROVOD_STALL_CHECK_TIME_SECONDS="0.1")
        if rank and late_rank == "waits for another tensor":
            total("other").in_background()
        if rank:
            wait_until((tmp_path / f"go {rank}").exists)
        assert total("conv1.bias").wait()[0][0] == 3
        if not rank and late_rank == "waits for another tensor":
            total("other").wait()
        basics.barrier()

    job = new_job(3)
    job.run(lambda _: None, connect=False)  # so that the ranks have opened their logs
    job.start(stall, connect=False)
    warnings = [
        f"still waiting for {ranks} to submit allreduce 'conv1.bias' after 0.1 s"
        for ranks in ("ranks 1-2", "rank 2")
    ]
    for rank, warning in enumerate(warnings, 1):
        wait_until(lambda warning=warning: warning in job.stderr(0))
        (tmp_path / f"go {rank}").touch()
    job.results()
    assert [job.stderr(0).count(warning) for warning in warnings] == [1, 1]


@pytest.mark.parametrize("late_rank", ["is busy", "waits for another tensor"])
def test_a_stall_ends_in_a_timeout(new_job, tmp_path, late_rank):
    def stall(rank):
        # The limit is also that of init(), so the ranks line up first.
        with commlib.init() as comm:
            comm.barrier()
        start(HOROVOD_STALL_SHUTDOWN_TIME_SECONDS=str(SHORT_TIMEOUT))
        if rank and late_rank == "is busy":
            return wait_until((tmp_path / "over").exists)
        name = "other" if rank else "conv1.bias"
        with pytest.raises(commlib.CommTimeoutError, match=f"allreduce '{name}'") as caught:
            total(name).wait()
        (tmp_path / "over").touch()
        # Of two that wait for each other, either may give up first.
        assert caught.value.ranks in ([[1]] if late_rank == "is busy" else [[0], [1]])
        with pytest.raises(commlib.CommTimeoutError):
            total()

    new_job(2).run(stall, connect=False)


@pytest.mark.parametrize("waiting", ["in a call", "in the background", "in join"])
def test_a_rank_failure(new_job, waiting):
    def run(rank):
        basics.init()
        basics.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        operation = collectives.join() if waiting == "in join" else total("grad")
        if waiting == "in the background":
            wait_until(lambda: operation.in_background().done)
        with pytest.raises(commlib.PeerLostError, match=r"rank 1 (.|\n)* waiting for") as caught:
            operation.wait()
        basics.shutdown()
        return caught.value.ranks

    job = new_job(3)
    job.start(run, connect=False)
    assert job.results([0, 2]) == [[1], [1]]


def test_ctrl_c_ends_a_wait_on_every_rank(new_job):
    def run(rank):
        basics.init()
        if rank == 0:
            interrupt_inside("_negotiate")
        with pytest.raises(commlib.CommError if rank else KeyboardInterrupt):
            total(f"only on {rank}").wait()

    new_job(2).run(run, connect=False)


def test_the_timeline(new_job, tmp_path):
    first, second = tmp_path / "first.json", tmp_path / "second.json"

    def run(rank):
        start(HOROVOD_TIMELINE=str(first), HOROVOD_TIMELINE_MARK_CYCLES="1")
        total('a "name"').wait()
        total().wait()
        basics.stop_timeline()
        total("unseen").wait()
        basics.start_timeline(second)
        total("b").wait()
        basics.shutdown()

    new_job(2).run(run, connect=False)
    events = json.loads(first.read_text())
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert set(tracks.values()) == {"rounds", "allreduce 'a \"name\"'", "unnamed operation"}
    waiting, running = (e for e in events if e["ph"] == "X")
    assert (waiting["name"], running["name"]) == ("NEGOTIATE_ALLREDUCE", "ALLREDUCE")
    assert waiting["ts"] + waiting["dur"] == running["ts"]
    assert running["args"] == {"tensors": ["float64[2]"]}
    assert [e["ph"] for e in events if e["ph"] in "be"] == list("bebe")
    assert "CYCLE_START" not in {e["name"] for e in json.loads(second.read_text())}


@pytest.mark.parametrize(("room", "then"), [(200, "basics.barrier()"), (0, "")])
def test_a_timeline_without_room_fails_the_program(spawn, room, then):
    code = f"""
    import resource
    from commlib.training import basics
    basics.init()
    basics.start_timeline("empty.json")
    basics.stop_timeline()
    # With no other room given, only the last byte does not fit.
    room = {room} or os.path.getsize("empty.json") - 1
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    basics.start_timeline("trace.json")
    {then}
    """
    job = spawn.start(python(code), stderr=subprocess.PIPE)
    words = job.communicate(timeout=DEADLINE)[1].decode()
    assert job.returncode == 1
    assert words.endswith("cannot write the timeline: File too large: 'trace.json'\n")


def test_commlibs_variables_come_before_horovods(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("COMMLIB_", "HOROVOD_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOROVOD_FUSION_THRESHOLD", "0")
    monkeypatch.setenv("HOROVOD_LOG_LEVEL", "TRACE")
    monkeypatch.setenv("HOROVOD_STALL_CHECK_DISABLE", "1")
    options = EngineOptions.load()
    assert (options.fusion_threshold, options.log_level, options.timeout) == (0, "debug", np.inf)
    monkeypatch.setenv("COMMLIB_FUSION_THRESHOLD", "1024")
    monkeypatch.setenv("COMMLIB_TIMEOUT", "10")
    options = EngineOptions.load()
    assert (options.fusion_threshold, options.timeout, options.stall_warning) == (1024, 10, 5)
    monkeypatch.setenv("COMMLIB_FUSION_THRESHOLD", "64MB")
    with pytest.raises(ValueError, match=r"COMMLIB_FUSION_THRESHOLD must be .* not '64MB'"):
        EngineOptions.load()


def test_a_missing_or_old_framework_names_the_package():
    assert require("numpy", "1.9", conda="c", pip="p") is np
    with pytest.raises(ImportError, match=r"not installed: run `conda install commlib-x`"):
        require("no_such_framework", "1", conda="commlib-x", pip="x")
    with pytest.raises(ImportError, match=rf"numpy 99\.1 or later, but found {np.__version__}"):
        require("numpy", "99.1", conda="c", pip="p")
