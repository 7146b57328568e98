"""A call that fails before it starts never lets the ranks pair different steps."""

import contextlib
import resource
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from harness import assert_works

from commlib import CommError, MismatchError


@contextlib.contextmanager
def address_space_for(spare):
    usual = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + spare, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)


@contextlib.contextmanager
def no_new_threads():
    """The C library keeps the stacks of ended threads, so those are used up first."""
    release, threads = threading.Event(), []
    with address_space_for(2 << 20):
        with contextlib.suppress(RuntimeError):
            for _ in range(100):
                thread = threading.Thread(target=release.wait)
                thread.start()
                threads.append(thread)
        try:
            yield
        finally:
            release.set()
    for thread in threads:
        thread.join()


FIRST_CALLS = {
    "a request": lambda comm: comm.iallreduce(np.ones(1)).wait(),
    "a message": lambda comm: comm.isend(np.ones(1), 0).wait(),
    "a bad argument": lambda comm: comm.iallreduce("text"),
}


@pytest.mark.parametrize("first", FIRST_CALLS)
def test_with_no_thread_for_a_request_every_rank_raises(new_job, first):
    def run(comm):
        comm.barrier()
        if comm.rank == 1:
            with no_new_threads(), pytest.raises((CommError, TypeError)):
                FIRST_CALLS[first](comm)
        cause = "cannot start the thread commlib-drive" if comm.rank else "rank 1 failed"
        with pytest.raises(CommError, match=cause):
            comm.allreduce(np.ones(1))

    new_job(2).run(run)


def test_with_no_thread_for_a_back_ends_request_every_rank_raises(new_job):
    def run(comm):
        comm.iallreduce(np.ones(1)).wait()
        for thread in threading.enumerate():
            if thread.name == "commlib-backend":
                thread.join()
        comm.barrier()
        if comm.rank == 1:
            with no_new_threads(), pytest.raises(RuntimeError, match="thread"):
                comm.iallreduce(np.ones(1))
        else:
            with contextlib.suppress(CommError):  # It may get through before the break.
                assert comm.allreduce(np.ones(1)) == 2
        with pytest.raises(CommError):
            comm.allreduce(np.ones(1))

    new_job(2, "gloo").run(run)


def test_with_no_thread_for_the_training_engine_every_rank_raises(new_job):
    def run(rank):
        from commlib.training import basics, collectives

        basics.init()
        if rank == 1:
            with no_new_threads(), pytest.raises(CommError, match="commlib-rounds"):
                collectives.allreduce([np.ones(1)], name="step").in_background()
        with pytest.raises(CommError):
            collectives.allreduce([np.ones(1)], name="step").wait()
        basics.shutdown()

    new_job(2).run(run, connect=False)


def test_with_no_memory_for_an_object_every_rank_raises(new_job):
    def run(comm):
        if comm.rank == 1:
            with address_space_for(8 << 20), pytest.raises(MemoryError):
                comm.broadcast_object(None)
            with pytest.raises(CommError, match="MemoryError"):
                comm.broadcast(np.zeros(1))
        else:
            with pytest.raises(CommError, match="rank 1 failed"):
                comm.broadcast_object(bytes(100 << 20))

    new_job(2).run(run)


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError


class Failing:
    def __init__(self, error):
        self.error = error

    def __dlpack__(self):
        raise self.error

    def __reduce__(self):
        raise self.error


@pytest.mark.parametrize(
    ("method", "error"),
    [
        ("allreduce", UnprintableError),
        ("allreduce", MemoryError),
        ("allgather_object", KeyboardInterrupt),
        ("allgather_object", MemoryError),
    ],
)
def test_any_failure_of_an_argument_keeps_the_ranks_in_step(pool, method, error):
    @pool.on_ranks("shm", 2)
    def _(comm):
        with pytest.raises(error if comm.rank else MismatchError):
            getattr(comm, method)(Failing(error) if comm.rank else 1.0)
        assert_works(comm)


def test_any_failure_before_a_back_ends_call_keeps_the_ranks_in_step(pool):
    @pool.on_ranks("gloo", 2)
    def _(comm):
        from commlib.communicator.backends.placement import HostPlacement

        failing = mock.patch.object(HostPlacement, "placeholder", side_effect=MemoryError)
        expected = pytest.raises(MemoryError if comm.rank else MismatchError)
        with failing if comm.rank else contextlib.nullcontext(), expected:
            comm.allreduce(np.ones(1))
        assert_works(comm)
