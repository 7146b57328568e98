"""Changing the timeout of a communicator, or of one thread's calls."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import assert_works

from commlib import CommTimeoutError

BRIEF = 0.05


def late_barrier(comm):
    time.sleep(8 * BRIEF * comm.rank)
    comm.barrier()


def test_a_timeout_can_be_made_longer_and_shorter(new_job):
    def run(comm):
        comm._set_timeout(BRIEF)
        comm._set_timeout(300)
        late_barrier(comm)
        if comm.rank == 0:
            comm._set_timeout(BRIEF)
            with pytest.raises(CommTimeoutError, match=r"after 0\.05 s waiting for rank 1"):
                comm.barrier()

    new_job(2).run(run)


def test_a_changed_timeout_limits_a_shrink(new_job):
    def run(comm):
        if comm.rank == 0:
            comm._set_timeout(BRIEF)
            with pytest.raises(CommTimeoutError, match=r"0\.05 s waiting for rank 1 in shrink"):
                comm.shrink()

    new_job(2).run(run)


def test_a_calls_timeout_holds_for_its_thread_until_it_is_reset(new_job):
    def run(comm):
        comm._set_call_timeout(BRIEF)
        with ThreadPoolExecutor() as pool:
            pool.submit(late_barrier, comm).result()
        comm._set_call_timeout(None)
        late_barrier(comm)
        assert_works(comm)
        if comm.rank == 0:
            comm._set_call_timeout(BRIEF)
            request = comm.ibarrier()
            comm._set_call_timeout(None)
            with pytest.raises(CommTimeoutError, match=r"after 0\.05 s"):
                request.wait()

    new_job(2).run(run)
