"""The elastic driver behind a Pool, as Ray and Spark use it. The workers are real processes."""

import os
import pickle
import subprocess
import sys
import threading

import cloudpickle
import pytest

import commlib
from commlib.runtime.elastic import Limits, run_on

cloudpickle.register_pickle_by_value(sys.modules[__name__])

_SERVE = """
import pickle, sys
from commlib.runtime.elastic import work
sys.stdout.buffer.write(work(*pickle.load(sys.stdin.buffer)))
"""
LOOPBACK = {"COMMLIB_INTERFACE": "lo"}


class Children:
    def __init__(self, **hosts):
        self.hosts, self.processes, self.stopped = hosts, {}, []

    def discover(self):
        return self.hosts

    def start(self, worker, call, done):
        if worker.host == "broken":
            raise OSError("no room")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.processes[worker.id] = subprocess.Popen(
            [sys.executable, "-c", _SERVE], **pipes
        )

        def attend():
            reply, _ = process.communicate(pickle.dumps((worker, call)))
            done(reply or RuntimeError("the actor died"))

        threading.Thread(target=attend).start()

    def stop(self, worker):
        self.stopped.append(worker.id)
        if worker.id in self.processes:
            self.processes[worker.id].kill()


def meet_again_without_worker_0():
    with commlib.init() as comm:
        comm.barrier()
    if os.environ["COMMLIB_WORKER"] == "0":
        os._exit(1)
    with commlib.init() as comm:
        return comm.allgather_object(int(os.environ["COMMLIB_WORKER"]))


def fail_on_rank_1():
    with commlib.init() as comm:
        comm.barrier()
        if comm.rank == 1:
            raise KeyError("label")
        comm.barrier()


def test_results_come_from_the_last_members(capfd):
    pool = Children(a=2, b=1, broken=1)
    limits = Limits(n=3, min_np=2, cooldown=(600, 600))
    assert run_on(pool, meet_again_without_worker_0, limits, env=LOOPBACK) == [[1, 2], [1, 2]]
    assert sorted(pool.stopped) == [0, 1, 2, 3]
    said = capfd.readouterr().err
    assert "worker 0 (rank 0) on a was lost: RuntimeError: the actor died" in said
    assert "cannot start a worker on broken: OSError('no room')" in said


def test_the_first_failure_comes_back_with_its_traceback():
    with pytest.raises(commlib.RankError, match="in fail_on_rank_1") as caught:
        run_on(Children(a=2), fail_on_rank_1, Limits(n=2, min_np=1), env=LOOPBACK)
    assert (caught.value.rank, repr(caught.value.__cause__)) == (1, "KeyError('label')")


def test_too_few_slots_time_out():
    pool = Children(a=1)
    with pytest.raises(commlib.CommTimeoutError, match="of the 2 slots"):
        run_on(pool, print, Limits(n=2, timeout=0.3), env=LOOPBACK)
    assert not pool.processes
