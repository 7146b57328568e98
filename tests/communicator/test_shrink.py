"""Going on without the ranks that died or left. test_shrink_silence.py has those that are mute."""

import gc
import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from harness import SHORT_TIMEOUT, assert_works, check_every_collective, wait_until
from interrupts import interrupt_when_blocked, when_blocked
from spawning import state_of
from surviving import shrink_after_failure, shrink_until

from commlib import CommError, CommTimeoutError, PeerLostError
from commlib.status import flight_record


def kill(job, *ranks):
    for rank in ranks:
        os.kill(job.pid(rank), signal.SIGKILL)
    wait_until(lambda: not any(state_of(job.pid(rank)) for rank in ranks))


def await_shrinking(comm):
    """Wait until another rank is inside `shrink`."""
    with pytest.raises(PeerLostError):
        comm.barrier()


@pytest.mark.parametrize("victim", [0, 3])
def test_the_survivors_of_a_kill_go_on_in_their_old_order(new_job, transport, victim):
    def work(comm):
        assert comm.members == (0, 1, 2, 3, 4)
        with shrink_after_failure(comm, count=500_000) as survivors:
            for count in (3, 100_000):
                check_every_collective(survivors, count, "float32")
            with pytest.raises(CommError, match="closed"):
                comm.barrier()
            with pytest.raises(CommError, match="closed"):
                comm.shrink()
            comm.close()
            assert_works(survivors)
            assert survivors.job == comm.job == flight_record()["communicators"][0]["job"]
            return survivors.rank, survivors.size, survivors.members

    job = new_job(5, transport)
    job.run(assert_works)
    job.start(work)
    time.sleep(0.05)
    kill(job, victim)
    left = tuple(rank for rank in range(5) if rank != victim)
    assert job.results(left) == [(rank, 4, left) for rank in range(4)]


def test_each_of_several_deaths_costs_one_shrink(new_job):
    def work(comm):
        sizes = []
        while comm.size > 1:
            if comm.rank == comm.size - 1:
                comm.barrier()  # which the others' shrink has ended before
                os.kill(os.getpid(), signal.SIGKILL)
            with suppress(PeerLostError):
                comm.barrier()
            comm = shrink_after_failure(comm)
            sizes.append(comm.size)
        return sizes

    job = new_job(4)
    job.start(work)
    assert job.results([0]) == [[3, 2, 1]]


def test_one_survivor_of_four_needs_no_vote(new_job, transport):
    job = new_job(4, transport)
    job.run(assert_works)
    kill(job, 0, 1, 3)
    job.start(lambda comm: assert_works(alone := comm.shrink()) or alone.members, [2])
    assert job.results([2]) == [(2,)]


def test_a_healthy_communicator_shrinks_to_the_same_ranks_and_no_call_is_cut_short(
    new_job, transport
):
    def work(comm):
        for _ in range(10):
            # The root is through long before the others.
            x = comm.broadcast(np.full(300_000, comm.rank + 1))
            if comm.rank < 2:
                x = comm.recv(x, 0) if comm.rank else comm.send(x, 1) or x
            assert (x == 1).all()
            comm = comm.shrink()
        return comm.members

    assert new_job(3, transport).run(work) == [(0, 1, 2)] * 3


def test_a_rank_that_closed_is_gone_though_its_process_stays(new_job):
    def work(comm):
        group = comm.split(0)
        members = group.close() if comm.rank < 3 else group.shrink().members
        assert_works(comm)
        return members

    assert new_job(5).run(work) == [None] * 3 + [(3, 4)] * 2


def test_a_rank_that_shrinks_ends_its_requests_and_the_waits_of_the_others(new_job, transport):
    def work(comm):
        if comm.rank == 0:
            request = comm.irecv(np.empty(1), 1)
            survivors = comm.shrink()
            with pytest.raises(CommError, match="closed"):
                request.wait()
        else:
            with pytest.raises(PeerLostError, match=r"ranks? 0.* called shrink"):
                comm.barrier() if comm.rank == 1 else comm.recv(np.empty(1), 0)
            survivors = comm.shrink()
        assert_works(survivors)
        return survivors.size

    assert new_job(3, transport).run(work) == [3] * 3


def test_groups_shrink_apart_from_their_parent_and_keep_their_order(new_job, transport):
    def prepare(comm):
        comm.group = comm.split(comm.rank % 2, -comm.rank)

    def recover(comm):
        group = comm.group if comm.rank % 2 else shrink_after_failure(comm.group)
        everyone = shrink_after_failure(comm)
        again = everyone.split(everyone.rank // 3)
        for each in (group, everyone, again):
            assert_works(each)
        return group.members, everyone.members, again.members

    job, left = new_job(6, transport), (0, 1, 2, 3, 5)
    job.run(prepare)
    kill(job, 4)
    job.start(recover, left)
    assert job.results(left) == [
        ((5, 3, 1) if rank % 2 else (2, 0), left, (0, 1, 2) if rank < 3 else (3, 5))
        for rank in left
    ]


@pytest.mark.parametrize("second", [0, 2], ids=["leader", "follower"])
def test_a_rank_that_dies_inside_shrink_is_dropped_too(new_job, transport, second):
    job = new_job(5, transport)
    job.run(assert_works)
    job.start(lambda comm: comm.shrink(), [second])
    job.start(await_shrinking, [4])
    job.results([4])
    early = [rank for rank in (0, 1, 2) if rank != second]
    job.start(lambda comm: shrink_until(comm.shrink(), 3), early)
    kill(job, second, 3)
    job.start(lambda comm: shrink_until(comm.shrink(), 3), [4])
    # If its death is reported late, the first communicator still has it, and is broken.
    first, *others = job.results([*early, 4])
    assert first in ([(*early, 4)], [(0, 1, 2, 4), (*early, 4)])
    assert others == [first] * 2


def die_at_random(seed, victims):
    """Have each victim die some hundred microseconds into a `shrink`."""

    def work(comm):
        me = comm.rank
        dice = random.Random(f"{seed} {me}")
        fatal = random.Random(seed).randrange(3) + dice.randrange(2) if me in victims else None
        series = []
        while comm.size > size_left:
            if len(series) == fatal:
                # The kernel ends it, wherever its threads are.
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.setitimer(signal.ITIMER_REAL, 10 ** dice.uniform(-4.3, -2))
            comm = comm.shrink()
            series.append(comm.members)
        assert_works(comm)
        return series

    size_left = 6 - len(victims)
    return work


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.silence) for seed in range(4, 100))]
)
def test_all_see_the_same_series_whenever_ranks_die(new_job, transport, seed):
    dice = random.Random(seed)
    # Rank 0 leads the first round, and rank 1 the second.
    victims = {*range(dice.randrange(3)), *dice.sample(range(6), 2)}
    left = tuple(rank for rank in range(6) if rank not in victims)
    job = new_job(6, transport)
    job.run(assert_works)
    job.start(die_at_random(seed, victims))
    first, *others = job.results(left)
    assert first[-1] == left
    assert all(series == first for series in others)


def holdings():
    gc.collect()
    maps = Path("/proc/self/maps").read_text()
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "segments": maps.count("memfd:commlib "),
    }


def test_shrinking_down_to_one_rank_leaks_nothing(new_job, transport):
    def work(comm):
        comm.alltoall(np.zeros(comm.size))
        comm.ibarrier().wait()
        me, most = comm.rank, holdings()
        for size in range(comm.size - 1, 0, -1):
            if comm.rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            comm = shrink_after_failure(comm)
            for _ in range(5):
                comm.ialltoall(np.zeros(comm.size)).wait()
                comm = comm.shrink()
            assert comm.size == size
        assert comm.members == (me,)
        wait_until(lambda: all(count <= most[name] for name, count in holdings().items()))
        comm.close()

    job = new_job(5, transport)
    # UCX keeps a thread and some descriptors from its first use on.
    job.run(lambda comm: comm.alltoall(np.zeros(comm.size)) is None or comm.close(), timeout=99)
    job.start(lambda _: holdings(), [4], connect=False)
    [idle] = job.results([4])
    job.start(work)
    job.results([4])
    job.start(lambda _: holdings(), [4], connect=False)
    assert job.results([4]) == [idle]


def test_a_rank_that_never_shrinks_is_a_timeout_and_goes_on_alone_if_it_comes(new_job):
    def wait(comm):
        with pytest.raises(CommTimeoutError, match="waiting for rank 2 in shrink") as caught:
            comm.shrink()
        return caught.value.ranks

    job = new_job(3)
    job.run(assert_works, timeout=SHORT_TIMEOUT)
    job.start(wait, [0, 1], timeout=SHORT_TIMEOUT)
    assert job.results([0, 1]) == [[2], [2]]
    assert "still waiting for rank 2 in shrink" in job.stderr(0)
    job.start(lambda comm: comm.shrink().members, [2], timeout=SHORT_TIMEOUT)
    assert job.results([2]) == [(2,)]


@pytest.mark.parametrize("how", ["interrupt", "close"])
def test_the_wait_can_be_ended_and_the_others_go_on(new_job, how):
    def give_up(comm):
        thread = interrupt_when_blocked() if how == "interrupt" else when_blocked(comm.close)
        with pytest.raises(KeyboardInterrupt if how == "interrupt" else CommError):
            comm.shrink()
        thread.join()

    job = new_job(3)
    # This keeps the process in the job, so that only its withdrawal tells the others.
    job.run(lambda comm: setattr(comm, "kept", comm.split(0)))
    job.start(give_up, [0])
    job.results([0])
    job.start(lambda comm: shrink_until(comm.shrink(), 2), [1, 2])
    assert job.results([1, 2]) == [[(1, 2)]] * 2
