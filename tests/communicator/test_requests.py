"""`cancel`, `wait_any`, `wait_all` and `await`."""

import asyncio
import os
import signal
import threading
import time

import numpy as np
import pytest
from harness import assert_same, assert_works, sample

from commlib import (
    ANY,
    CancelledError,
    MismatchError,
    PeerLostError,
    StillPendingError,
    wait_all,
    wait_any,
)


@pytest.mark.parametrize("pattern", [(1, 3), (ANY, 3), (1, ANY), (ANY, ANY)])
def test_a_cancelled_receive_leaves_the_message_to_the_next(on_ranks, pattern):
    @on_ranks(2)
    def _(comm):
        if comm.rank == 0:
            outs = np.zeros((4, 1))
            requests = [comm.irecv(out, *pattern) for out in outs]
            for request in (requests[3], requests[0], requests[2]):
                assert request.cancel()
                assert (request.done(), request.cancel(), request.src) == (True, True, None)
                with pytest.raises(CancelledError, match=r"recv\(src=.*took no message"):
                    request.wait()
        comm.barrier()
        if comm.rank:
            comm.send(np.ones(1), 0, 3)
            comm.send(np.full(1, 2.0), 0, 3)
        else:
            assert (requests[1].wait(), requests[1].cancel()) == (1, False)
            assert comm.recv(None, *pattern) == 2
            assert outs.ravel().tolist() == [0, 1, 0, 0]
        assert_works(comm)


@pytest.mark.parametrize("count", [1, 2000, 100_000])
def test_no_message_is_lost_in_a_race_with_cancel(on_ranks, count):
    @on_ranks(2)
    def _(comm):
        for number in range(100):
            if comm.rank:
                comm.send_object(np.full(count, number), 0)
                continue
            while (request := comm.irecv_object([1, ANY][number % 2])).cancel():
                time.sleep(1e-4)
            assert_same(request.wait(), np.full(count, number))


def test_cancel_ends_another_threads_wait(on_ranks):
    @on_ranks(1)
    def _(comm):
        request = comm.irecv(None, ANY)
        threading.Timer(0.05, request.cancel).start()
        with pytest.raises(CancelledError):
            request.wait()


@pytest.mark.borrowable
def test_only_a_receive_can_be_cancelled(on_ranks):
    @on_ranks(2)
    def _(comm):
        for request in (comm.iallreduce(np.ones(1)), comm.isend(np.ones(1), comm.rank)):
            with pytest.raises(ValueError, match="only a receive"):
                request.cancel()
            request.wait()
        assert comm.recv(None, comm.rank) == 1


@pytest.mark.parametrize("communicators", [1, 2])
def test_wait_any_gives_each_request_as_it_ends(on_ranks, communicators):
    @on_ranks(2)
    def _(world):
        with world.split(0) as other:
            comms = [world, other][:communicators] * 4
            if world.rank:
                for tag in (2, 0, 3, 1):
                    world.recv_object(0)
                    comms[tag].send_object(tag, 0, tag)
                return world.barrier()
            requests = [comms[tag].irecv_object(1, tag) for tag in range(4)]
            for timeout in (0, 0.05):
                with pytest.raises(StillPendingError, match="no request is done"):
                    wait_any(requests, timeout)
            for tag in (2, 0, 3, 1):
                world.send_object("next", 1)
                assert (wait_any(requests), requests[tag].wait(0)) == (tag, tag)
                requests[tag] = None
            with pytest.raises(ValueError, match="no request"):
                wait_any(requests)
            world.barrier()


def test_wait_any_prefers_the_request_that_ended_first(on_ranks):
    @on_ranks(1)
    def _(comm):
        requests = [comm.irecv_object(0, tag) for tag in range(3)]
        for tag in (1, 2, 0):
            comm.send_object(None, 0, tag)
            requests[tag].wait()
        assert (wait_any(requests), wait_any(iter(requests[::2]))) == (1, 1)


def test_a_failure_is_raised_with_its_index(on_ranks):
    @on_ranks(1)
    def _(comm):
        requests = [None, comm.irecv(np.zeros(2), 0), comm.irecv(None, 0)]
        comm.send(np.zeros(3), 0)
        with pytest.raises(MismatchError) as raised:
            wait_any(requests)
        assert raised.value.index == 1
        with pytest.raises(StillPendingError, match=r"request 2 is not done after 0\.05 s"):
            wait_all(requests, 0.05)
        comm.send(np.zeros(3), 0)
        with pytest.raises(MismatchError) as raised:
            wait_all(requests)
        assert (raised.value.index, requests[2].done()) == (1, True)
        for wait in (wait_any, wait_all):
            with pytest.raises(TypeError, match="only requests"):
                wait([requests[2], "a request"])
            with pytest.raises(ValueError, match="timeout"):
                wait(requests[2:], -1)


@pytest.mark.borrowable
def test_every_kind_of_request_can_be_waited_for_together(on_ranks):
    @on_ranks(2)
    def _(comm):
        def start():
            x, peer = np.ones(100_000, "f4"), 1 - comm.rank
            return [comm.iallreduce(x), comm.irecv(None, peer), comm.isend(x, peer), None]

        async def gather(requests):
            return await asyncio.gather(*requests)

        requests = start()
        assert requests[wait_any(requests[:1])].done()
        for results in (wait_all(requests), [*asyncio.run(gather(start()[:3])), None]):
            assert [results[0].sum(), results[1].sum(), *results[2:]] == [2e5, 1e5, None, None]


def test_other_tasks_run_while_one_awaits(on_ranks):
    @on_ranks(2)
    def _(comm):
        async def echo(tag):
            await comm.isend(await comm.irecv(None, 0, tag), 0, tag)

        async def ask(tag):
            await asyncio.sleep(0.001 * (tag % 5))
            x = sample(tag * 20, "i4", tag)
            await comm.isend(x, 1, tag)
            assert_same(await comm.irecv(None, 1, tag), x)

        async def main():
            await asyncio.gather(*map(echo if comm.rank else ask, range(1500)))

        asyncio.run(main())


def test_an_await_does_not_poll(on_ranks):
    @on_ranks(2)
    def _(comm):
        if comm.rank:
            comm.recv_object(0)
            time.sleep(0.5)
            return comm.send_object("late", 0)
        loop, wakeups = asyncio.new_event_loop(), []
        select = loop._selector.select
        loop._selector.select = lambda timeout: wakeups.append(timeout) or select(timeout)
        comm.send_object("now", 1)
        assert loop.run_until_complete(comm.irecv_object()) == "late"
        loop.close()
        assert len(wakeups) < 10


def test_cancelling_a_task_cancels_its_receive(on_ranks):
    @on_ranks(1)
    def _(comm):
        async def main():
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(comm.irecv_object(), 0.02)
            shielded = comm.irecv_object()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.shield(shielded), 0.02)
            comm.send_object("kept", 0)
            return await shielded

        assert asyncio.run(main()) == "kept"


@pytest.mark.parametrize("over", ["shm", "tcp", "ucx"])
@pytest.mark.parametrize("way", ["await", "wait_any"])
def test_they_raise_when_a_rank_dies(new_job, over, way):
    async def outcome(request):
        return await request

    def run(comm):
        request = comm.irecv_object()
        if comm.rank:
            request.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        comm.send_object("die", 1)
        with pytest.raises(PeerLostError, match="rank 1 died"):
            asyncio.run(outcome(request)) if way == "await" else wait_any([request])

    job = new_job(2, over)
    job.start(run)
    job.results([0])
