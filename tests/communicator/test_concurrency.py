"""Requests, threads, the GIL, and what a waiting rank costs."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import DEADLINE, assert_same, assert_works, reduced, sample, samples, wait_until

from commlib import CommError, CommTimeoutError


def test_requests_are_numbered_when_submitted(on_ranks):
    @on_ranks(3)
    def _(comm):
        inputs = [samples(3, count, "int32", count) for count in [1, 70_000, 300, 5000] * 10]
        requests = [comm.iallreduce(each[comm.rank]) for each in inputs]
        assert_works(comm)
        for i in np.random.default_rng(comm.rank).permutation(len(inputs)):
            assert_same(requests[i].wait(), reduced(inputs[i]))


def test_a_wait_that_runs_out_of_time_breaks_nothing(on_ranks, tmp_path):
    @on_ranks(2)
    def _(comm):
        inputs = samples(2, 10, "int32")
        if comm.rank == 1:
            wait_until((tmp_path / "timed out").exists)
        request = comm.iallreduce(inputs[comm.rank])
        if comm.rank == 0:
            for seconds in (0, 0.05):
                started = time.monotonic()
                with pytest.raises(CommTimeoutError):
                    request.wait(timeout=seconds)
                assert time.monotonic() - started >= seconds
                assert not request.done()
            (tmp_path / "timed out").touch()
        result = request.wait()
        assert_same(result, reduced(inputs))
        assert request.done()
        assert request.wait(0) is result
        assert_works(comm)


def test_a_request_advances_while_its_caller_does_something_else(on_ranks, tmp_path):
    @on_ranks(3)
    def _(comm):
        inputs = samples(3, 3_000_000, "int32")
        request = comm.iallreduce(inputs[comm.rank])
        if comm.rank == 0:
            wait_until((tmp_path / "finished").exists)
            wait_until(request.done)
        else:
            request.wait()
            (tmp_path / "finished").touch()
        assert_same(request.wait(), reduced(inputs))


def test_a_request_keeps_its_arrays_alive_even_if_it_is_dropped(on_ranks):
    @on_ranks(2)
    def _(comm):
        inputs = samples(2, 500_000, "int64")
        if comm.rank == 0:
            comm.iallreduce(inputs[0].copy(), out=np.empty_like(inputs[0]))
            gc.collect()
            # These would take the place of arrays that had been freed.
            others = [np.full(500_000, -1) for _ in range(4)]
            comm.send(1, 1)
            comm.barrier()
            assert all((other == -1).all() for other in others)
        else:
            comm.recv(np.empty((), np.int64), 0)
            assert_same(comm.allreduce(inputs[1]), reduced(inputs))
            comm.barrier()


def test_calls_keep_no_reference_to_their_arrays(on_ranks):
    @on_ranks(2)
    def _(comm):
        x, out = np.ones(1000), np.ones(1000)
        results = [comm.allreduce(x), comm.iallgather(x).wait(), comm.broadcast(x)]
        comm.iallreduce(x, out=out).wait()
        with pytest.raises(CommError):
            comm.allreduce(x[comm.rank :])
        references = [weakref.ref(array) for array in (x, out, *results)]
        del x, out, results
        gc.collect()
        assert [reference() for reference in references] == [None] * 5


def test_two_threads_use_two_communicators(on_ranks):
    @on_ranks(3)
    def _(comm):
        def work(group, seed):
            for count in [1, 500, 40_000] * 15:
                inputs = samples(3, count, "int32", seed)
                assert_same(group.allreduce(inputs[group.rank]), reduced(inputs))

        with comm.split(0) as other, ThreadPoolExecutor(2) as threads:
            for future in [threads.submit(work, comm, 1), threads.submit(work, other, 2)]:
                future.result(DEADLINE)
            comm.barrier()


def test_threads_share_a_communicator_for_messages(on_ranks):
    @on_ranks(2)
    def _(comm):
        def echo(tag):
            for count in [1, 30_000] * 15:
                x = sample(count, "int32", tag)
                if comm.rank == 0:
                    comm.send(x, 1, tag)
                assert_same(comm.recv(np.empty_like(x), 1 - comm.rank, tag), x)
                if comm.rank == 1:
                    comm.send(x, 0, tag)

        with ThreadPoolExecutor(3) as threads:
            futures = [threads.submit(echo, tag) for tag in range(3)]
            for _ in range(30):
                assert_works(comm)
            for future in futures:
                future.result(DEADLINE)


WAITS = {
    "allreduce": lambda comm: comm.allreduce(np.ones(1)),
    "request": lambda comm: comm.ibarrier().wait(),
    "recv": lambda comm: comm.send(1.0, 0) if comm.rank else comm.recv(np.empty(()), 1),
    "split": lambda comm: comm.split(None),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_releases_the_gil(on_ranks, tmp_path, wait):
    @on_ranks(2)
    def _(comm):
        # Rank 1 comes only after another thread of rank 0 has run.
        if comm.rank == 0:
            threading.Timer(0.05, (tmp_path / "ran").touch).start()
        else:
            wait_until((tmp_path / "ran").exists)
        WAITS[wait](comm)
        assert (tmp_path / "ran").exists()


def test_idle_and_waiting_ranks_leave_the_processor_alone(new_job, transport):
    seconds = 3

    @new_job(5, transport).run
    def used(comm):
        comm.iallreduce(np.ones(100_000)).wait()
        before = time.process_time()
        if comm.rank == 0:
            time.sleep(seconds)
            comm.send(1.0, 1)
        elif comm.rank == 1:
            comm.recv(np.empty(()), 0)
        if comm.rank < 3:
            comm.barrier()
        else:
            request = comm.ibarrier()
            time.sleep(seconds * (comm.rank == 4))
            request.wait()
        return time.process_time() - before

    assert max(used) < 0.01 * seconds
