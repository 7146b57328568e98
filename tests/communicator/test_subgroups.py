"""Groups that only their members open, whose errors give global ranks and a name."""

import json
import os
import signal

import numpy as np
import pytest
from harness import DEADLINE, SHORT_TIMEOUT, assert_works, wait_until

from commlib import CommError, CommTimeoutError, MismatchError, PeerLostError, StillPendingError
from commlib.communicator.group import subgroup
from commlib.settings import Settings
from commlib.status import divergence, flight_record
from commlib.status.jobs import query_jobs
from commlib.status.report import describe


def named(comm, ranks, name="tp", **settings):
    return subgroup(comm, ranks, name, Settings.load(**settings))


@pytest.fixture(scope="module", params=["shm", "tcp", "mixed"])
def transport(request):
    return request.param


def test_only_the_members_take_part(on_ranks):
    @on_ranks(4)
    def _(comm):
        for ranks in ([3, 1], [3, 1], [1, 3], [0, 1, 2], [2], [2, 0, 3, 1]):
            if comm.rank in ranks:
                with named(comm, ranks) as group:
                    assert (group.job, group.members) == (comm.job, tuple(ranks))
                    assert group.allgather(comm.rank).tolist() == ranks
        assert_works(comm)


@pytest.mark.parametrize(
    ("ranks", "text"),
    [([], "needs ranks"), ([0, 4], "from 0 to 3, not 4"), ([0, -1], "not -1"), ([0, 0], "twice")],
)
def test_bad_ranks_are_refused(on_ranks, ranks, text):
    @on_ranks(4)
    def _(comm):
        with pytest.raises(ValueError, match=text):
            named(comm, ranks)
        with pytest.raises(ValueError, match="not in the sub-group"):
            named(comm, [(comm.rank + 1) % 4])
        assert_works(comm)


def test_errors_that_break_nothing_give_global_ranks_and_the_name(on_ranks):
    @on_ranks(4)
    def _(comm):
        if comm.rank not in (1, 3):
            return
        with named(comm, [3, 1]) as group, group.split(0, key=comm.rank) as part:
            for each in (group, part):
                with pytest.raises(MismatchError) as caught:
                    each.broadcast(np.ones(1), root=each.rank)
                title, *rows, _ = str(caught.value).splitlines()
                assert title.endswith(" of group tp")
                assert sorted(rows) == [
                    f"  rank {r}  broadcast(root={r}) float64[1]" for r in (1, 3)
                ]
            if comm.rank == 3:
                group.send(np.ones(2), 1)
                group.recv(np.ones(1), 1)
                group.barrier()
                return
            with pytest.raises(MismatchError, match="rank 3 of group tp sent 2 elements"):
                group.recv(np.ones(1), 0)
            request = group.ibarrier()
            with pytest.raises(StillPendingError, match=r"of group tp .* for rank 3") as caught:
                request.wait(0.01)
            assert caught.value.ranks == [3]
            group.send(np.ones(1), 0)
            request.wait()


def test_a_member_that_never_comes_is_named_and_a_late_one_is_not(new_job):
    def make(comm):
        timeout = SHORT_TIMEOUT if comm.rank == 1 else None
        with pytest.raises(CommTimeoutError, match=r"rank 3.* start-up of group tp") as caught:
            named(comm, [1, 2, 3], timeout=timeout, stall_warning=0.2 if timeout else None)
        return caught.value.ranks

    job = new_job(4, "tcp")
    job.run(assert_works)
    job.start(make, [1])
    warning = "(rank 1): still waiting for ranks 2-3 in start-up of group tp"
    wait_until(lambda: warning in job.stderr(1))
    job.start(make, [2])
    assert job.results([1, 2]) == [[3], [3]]
    job.run(assert_works)


def test_a_death_breaks_only_its_groups_and_new_ones_can_be_made(new_job, transport):
    def make(comm):
        comm.group = named(comm, [1, 2, 3]) if comm.rank else None

    def go_on(comm):
        with pytest.raises(PeerLostError):
            comm.barrier()
        with pytest.raises(PeerLostError, match=r"rank 2 died.*\(barrier\) of group tp") as caught:
            comm.group.barrier()
        assert caught.value.ranks == [2]
        with pytest.raises(PeerLostError, match=r"rank 2 died.*start-up of group dp"):
            named(comm, [1, 2, 3], "dp")
        assert_works(named(comm, [1, 3]))
        survivors = comm.group.shrink()
        with pytest.raises(MismatchError, match=r"group tp\n  rank 1 .*\n  rank 3 "):
            survivors.allreduce(np.ones(comm.rank))

    job = new_job(4, transport)
    job.run(make)
    os.kill(job.pid(2), signal.SIGKILL)
    job.start(go_on, [1, 3])
    job.results([1, 3])


def test_after_a_shrink_the_global_ranks_are_the_new_ones(new_job):
    @new_job(3).run
    def _(comm):
        if comm.rank == 0:
            return comm.close()
        survivors = comm.shrink()
        with pytest.raises(CommError, match="closed"):
            named(comm, [1, 2])
        with pytest.raises(MismatchError, match=r"group tp\n  rank 0 .*\n  rank 1 "):
            named(survivors, [0, 1]).allreduce(np.ones(comm.rank))
        return None


def test_a_member_that_shrinks_instead_ends_the_wait(new_job):
    @new_job(3).run
    def _(comm):
        if comm.rank == 1:
            with pytest.raises(PeerLostError, match="rank 2 called shrink") as caught:
                named(comm, [1, 2])
            assert caught.value.ranks == [2]
        assert_works(comm.shrink())


def test_status_adds_global_ranks_where_they_differ_from_the_jobs(new_job):
    def make(comm):
        comm.group = subgroup(comm, [0, 1], "tp", Settings.load(), global_ranks=[4, 7])
        return comm.job

    def report():
        [found] = query_jobs({name: [0, 1]}, 1, DEADLINE / 2)
        return list(describe(found))

    job = new_job(2)
    name = job.run(make)[0]
    job.start(lambda comm: comm.group.barrier(), [0])
    wait_until(lambda: report()[-1] == "Waiting for rank 1 (global rank 7).")
    assert "in #1 barrier of group tp" in report()[1]
    job.start(lambda comm: comm.group.barrier(), [1])
    job.results()


def test_a_name_stays_text_in_the_flight_record(new_job):
    name = 'a "b" \\ \x1b[2J\n\x9b ' + "é" * 200

    @new_job(2).run
    def records(comm):
        with pytest.raises(MismatchError):
            named(comm, [0, 1], name).allreduce(np.ones(1 + comm.rank))
        return json.loads(json.dumps(flight_record()))

    shown = 'a "b" \\ ?[2J??? ' + "é" * 92
    assert [comm["name"] for comm in records[1]["communicators"]] == [None, shown]
    lines = divergence(dict(enumerate(records)))
    assert lines[0] == f"group {shown} of ranks 0-1 diverged at collective #1:"
