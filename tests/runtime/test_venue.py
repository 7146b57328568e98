"""Workers that something else started: here, plain processes."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time

import cloudpickle
import numpy as np
import pytest

import commlib
from commlib.runtime.setbacks import Inquiry, Setback
from commlib.runtime.venue import Venue

WORKER = """
import os, pickle, sys
from commlib.runtime.seat import Seat
ticket, index, options, fn = pickle.load(sys.stdin.buffer)
with Seat(ticket, index, **options) as seat:
    result = seat.run(fn)
assert not {"RANK", "COMMLIB_SECRET", "COMMLIB_LAUNCHER"} & os.environ.keys()
pickle.dump(result, sys.stdout.buffer)
"""


def run(fn, workers, **options):
    """Return the results in the order of `workers`, which are each one's arguments for Seat."""
    with Venue(len(workers), local=True, **options) as venue, contextlib.ExitStack() as stack:
        processes = []
        for index, own in enumerate(workers):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", WORKER], **pipes))
            stack.callback(process.kill)
            process.stdin.write(cloudpickle.dumps((venue.ticket, index, own, fn)))
            process.stdin.close()
            processes.append(process)
        deadline = time.monotonic() + 120
        while any(process.poll() is None for process in processes):
            assert time.monotonic() < deadline
            venue.check()
            time.sleep(0.02)
        venue.check(final=True)
        return [pickle.load(process.stdout) for process in processes]


def test_ranks_go_machine_by_machine_and_see_their_machines_gpus(monkeypatch):
    def place():
        with commlib.init() as comm:
            assert os.environ["LOCAL_RANK"] == str(comm.local_rank)
            assert (os.environ["GIVEN"], os.environ["NCCL_DEBUG"]) == ("a b", "WARN")
            total = int(comm.allreduce(np.array(comm.rank)))
            return comm.rank, comm.local_rank, os.environ["CUDA_VISIBLE_DEVICES"], total

    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    workers = [{"node": node, "gpus": [gpu]} for node, gpu in zip("aba", "305", strict=True)]
    found = run(place, workers, env={"GIVEN": "a b"})
    assert found == [(0, 0, "3,5", 3), (2, 0, "0", 3), (1, 1, "3,5", 3)]


def test_the_cause_comes_back_and_not_the_losses_that_it_caused():
    def fail():
        try:
            with commlib.init() as comm:
                if comm.rank == 1:
                    raise KeyError("no such column")
                comm.barrier()
        except KeyError:
            time.sleep(0.3)  # So that the loss is reported first.
            raise

    with pytest.raises(commlib.RankError, match=r"^rank 1 on .* raised KeyError") as caught:
        run(fail, [{}, {}])
    assert caught.value.rank == 1
    assert "in fail" in caught.value.traceback
    assert caught.value.__cause__.args == ("no such column",)


def test_a_dead_worker_is_named():
    def die():
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        commlib.init()

    with pytest.raises(commlib.RankError, match=r"^rank 1 on .* \(pid \d+\) died"):
        run(die, [{}, {}])


def test_a_rank_that_is_lost_but_never_heard_of_is_blamed():
    inquiry = Inquiry({0: "first", 1: "second"})
    inquiry.hear(0, Setback.of(commlib.PeerLostError("rank 1 is silent", [1])))
    assert inquiry.verdict() is None
    error = inquiry.verdict(final=True)
    assert error.rank == 1
    assert str(error).startswith("second was still running when rank 0 lost it")


def test_missing_workers_are_counted_at_the_start_timeout():
    with Venue(2, start_timeout=1e-3, local=True) as venue:
        time.sleep(0.01)
        with pytest.raises(commlib.CommTimeoutError, match="only 0 of 2 workers started"):
            venue.check()


def test_a_ticket_does_not_show_the_secret():
    with Venue(1, env={"COMMLIB_SECRET": "hush"}, local=True) as venue:
        assert "hush" not in repr(venue.ticket)
