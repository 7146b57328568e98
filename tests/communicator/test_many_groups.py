"""More groups than the process has descriptors, which then share the job's connections."""

import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from harness import assert_same, assert_works, check_every_collective, sample, wait_until

from commlib import ANY, PeerLostError

OVER_SOCKETS = ["tcp", "mixed"]


def limit_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def threads():
    return len(os.listdir("/proc/self/task"))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def shared_groups(comm, count):
    """Return groups of all ranks that rank 1 cannot afford connections for."""
    if comm.rank == 1:
        limit_descriptors(100)
    comm.crowd = [comm.split(0) for _ in range(25)]
    before = descriptors()
    groups = [comm.split(0) for _ in range(count + 12)]
    assert descriptors() < before + 12
    return groups[:count]


@pytest.mark.parametrize("transport", ["shm", *OVER_SOCKETS])
def test_a_thousand_used_groups_fit_1024_descriptors(new_job, transport):
    @new_job(3, transport).run
    def _(comm):
        limit_descriptors(1024)
        at_first, memory = (descriptors(), threads()), resident_bytes()
        groups = [comm.split(0, key=(comm.rank + i) % 3) for i in range(1000)]
        most_threads = 0
        for i, group in enumerate(groups):
            assert group.allreduce(i + comm.rank) == 3 * i + 3
            assert group.iallreduce(i).wait() == 3 * i
            most_threads = max(most_threads, threads())
        assert most_threads < 100
        assert descriptors() < 600
        assert resident_bytes() - memory < 200 << 20
        wait_until(lambda: threads() <= at_first[1] + 1)
        # A group whose thread has ended gets another.
        request = groups[0].iallreduce(1)
        wait_until(request.done)
        for group in groups:
            group.close()
        assert_works(comm)
        wait_until(lambda: descriptors() < at_first[0] + 8)


def test_groups_that_replace_each_other_use_the_same_memory(new_job):
    @new_job(2).run
    def _(comm):
        for i in range(1200):
            if i == 200:
                before = resident_bytes()
            group = comm.split(0)
            group.close()
        assert resident_bytes() - before < 2 << 20


def test_most_groups_give_their_staging_memory_back(new_job):
    @new_job(2, "tcp").run
    def _(comm):
        groups, x = [comm.split(0) for _ in range(120)], np.zeros(1 << 19, np.int32)
        for i, group in enumerate(groups):
            if i == 70:
                before = resident_bytes()
            x[:] = i + comm.rank
            assert (group.allreduce(x, out=x) == 2 * i + 1).all()
        assert resident_bytes() - before < 8 << 20


@pytest.mark.parametrize("transport", OVER_SOCKETS)
def test_every_call_works_over_shared_connections(new_job, transport):
    @new_job(4, transport).run
    def _(comm):
        [group] = shared_groups(comm, 1)
        for count in (1, 5000, 1_000_003):
            check_every_collective(group, count, "int32", blocking=count != 5000)
        group.set_streams(3)
        check_every_collective(group, 300_000, "float32")


def test_large_calls_of_many_groups_run_at_once(new_job):
    @new_job(2, "tcp").run
    def _(comm):
        groups = list(enumerate(shared_groups(comm, 12)))[:: 1 if comm.rank else -1]
        inputs = {i: [sample(1_000_000, "int32", i, rank) for rank in (0, 1)] for i, _ in groups}
        requests = {i: group.iallreduce(inputs[i][comm.rank]) for i, group in groups}
        for i, request in requests.items():
            assert_same(request.wait(), inputs[i][0] + inputs[i][1])


def test_messages_that_nobody_reads_hold_up_no_other_group(new_job):
    @new_job(2, "tcp").run
    def _(comm):
        *unread, other = shared_groups(comm, 40)
        messages = [(group, sample(8000, "int8", i)) for group in unread for i in range(30)]
        if comm.rank == 0:
            for group, x in messages:
                group.send(x, 1)
            for group in unread:
                group.close()
        assert_works(other)
        for group, x in messages if comm.rank else ():
            assert_same(group.recv(np.empty_like(x), 0), x)


def test_what_was_sent_arrives_after_its_sender_has_ended(new_job):
    def send(comm):
        [comm.group] = shared_groups(comm, 1)
        if comm.rank == 0:
            comm.group.send(np.arange(100), 1)

    def receive(comm):
        assert_same(comm.group.recv(np.empty(100, int), 0), np.arange(100))
        with pytest.raises(PeerLostError, match="rank 0 died"):
            comm.group.recv(np.empty(100, int), 0)

    job = new_job(2, "tcp")
    job.run(send)
    os.kill(job.pid(0), signal.SIGKILL)
    job.start(receive, [1])
    job.results([1])


def test_a_receive_from_any_source_works_over_shared_connections(new_job):
    @new_job(4, "mixed").run
    def _(comm):
        [group] = shared_groups(comm, 1)
        if comm.rank == 1:
            assert sorted(group.recv(np.empty((), int), ANY) for _ in range(3)) == [0, 2, 3]
        else:
            group.send(comm.rank, 1)
        group.barrier()


def test_a_receive_from_a_rank_that_has_closed_the_group_fails(new_job):
    @new_job(5, "tcp").run
    def _(comm):
        [group] = shared_groups(comm, 1)
        if comm.rank == 0:
            group.close()
        else:
            with pytest.raises(PeerLostError, match="rank 0 exited or closed"):
                group.recv(np.empty(1), 0)
        assert_works(comm)


@pytest.mark.parametrize("transport", OVER_SOCKETS)
def test_a_group_on_shared_connections_shrinks(new_job, transport):
    def make(comm):
        [comm.group] = shared_groups(comm, 1)

    def go_on(comm):
        with pytest.raises(PeerLostError, match="rank 2 died"):
            comm.group.allreduce(np.ones(1_000_000))
        survivors = comm.group.shrink()
        check_every_collective(survivors, 100_000, "int32")
        return survivors.members

    job = new_job(3, transport)
    job.run(make)
    job.start(go_on, [0, 1])
    os.kill(job.pid(2), signal.SIGKILL)
    assert job.results([0, 1]) == [(0, 1), (0, 1)]
