"""Going on without ranks that may still be alive, which takes a majority."""

import os
import signal

import pytest
from harness import SHORT_TIMEOUT, assert_works
from surviving import expect_exclusion, freeze, shrink_until

QUICK = {"heartbeat_timeout": SHORT_TIMEOUT}
slow = pytest.mark.silence


def divide(job, going_on):
    """Expect those ranks to carry on together, and return what the others are told."""
    others = [rank for rank in range(job.size) if rank not in going_on]
    job.start(lambda comm: shrink_until(comm, len(going_on))[-1], going_on, **QUICK)
    job.start(expect_exclusion, others, **QUICK)
    assert job.results(going_on) == [going_on] * len(going_on)
    return others


@pytest.mark.parametrize(
    ("way", "victim"),
    [("mixed", 0), *(pytest.param(way, 2, marks=slow) for way in ("shm", "tcp", "ucx"))],
)
def test_a_frozen_rank_is_dropped_and_told_so_when_it_wakes(new_job, way, victim):
    job = new_job(4, way)
    job.run(assert_works, **QUICK)
    freeze(job, victim)
    divide(job, tuple(rank for rank in range(4) if rank != victim))
    os.kill(job.pid(victim), signal.SIGCONT)
    [(ranks, message)] = job.results([victim])
    assert ranks == [victim]
    assert "the others consider it lost" in message


@pytest.mark.parametrize(
    ("places", "going_on"),
    [
        pytest.param([0, 0, 1, 1, 1], (2, 3, 4), id="the majority"),
        pytest.param([0, 1, 1, 0], (0, 3), id="the side with the lowest member"),
        pytest.param([0, 1], (0,), id="the first of two", marks=slow),
    ],
)
def test_one_side_of_a_partition_goes_on(new_job, new_cluster, places, going_on):
    hosts = new_cluster(2).hosts
    job = new_job(len(places), hosts=[hosts[place] for place in places])
    job.run(assert_works, **QUICK)
    hosts[1].cut()
    for ranks, message in job.results(divide(job, going_on)):
        assert tuple(ranks) == going_on
        assert "may go on as the majority" in message


@slow
def test_no_side_goes_on_if_none_is_a_majority(new_job, new_cluster):
    hosts = new_cluster(3).hosts
    job = new_job(3, hosts=hosts)
    job.run(assert_works, **QUICK)
    for host in hosts:
        host.cut()
    assert [ranks for ranks, _ in job.run(expect_exclusion, **QUICK)] == [[1, 2], [0, 2], [0, 1]]


@slow
def test_the_dead_count_for_neither_side(new_job):
    job = new_job(6)
    job.run(assert_works, **QUICK)
    for rank in (0, 1, 2):
        os.kill(job.pid(rank), signal.SIGKILL)
    freeze(job, 3)
    job.start(lambda comm: shrink_until(comm, 2)[-1], [4, 5], **QUICK)
    assert job.results([4, 5]) == [(4, 5)] * 2


@slow
def test_of_two_ranks_that_cannot_reach_each_other_the_lower_stays(new_job, new_cluster):
    hosts = new_cluster(3).hosts
    job = new_job(3, hosts=hosts)
    job.run(assert_works, **QUICK)
    hosts[1].ip(f"neighbour replace {hosts[2].address} lladdr 02:00:00:00:00:01 dev eth0")
    [(ranks, message)] = job.results(divide(job, (0, 1)))
    assert ranks == [1]
    assert "it cannot reach rank 1" in message


def test_a_death_that_the_launcher_confirms_needs_no_vote_and_no_heartbeat(new_job, new_cluster):
    def outlive(comm):
        with pytest.raises(ValueError, match="member must be from 0 to 2, not 3"):
            comm._confirm_death(3)
        for member in (0, 1, 2):  # its own is ignored
            comm._confirm_death(member)
        return shrink_until(comm, 1)[-1]

    first, second = new_cluster(2).hosts
    never = {"heartbeat_timeout": float("inf")}
    job = new_job(3, hosts=[first, first, second])
    job.run(assert_works, **never)
    first.cut()
    job.start(outlive, [2], **never)
    assert job.results([2]) == [(2,)]


def test_a_death_can_be_confirmed_through_a_communicator_that_has_shrunk(new_job):
    def outlive(comm):
        survivors = comm.shrink()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        comm._confirm_death(1)
        return shrink_until(survivors, 1)[-1]

    job = new_job(2)
    job.start(outlive, heartbeat_timeout=float("inf"))
    assert job.results([0]) == [(0,)]
