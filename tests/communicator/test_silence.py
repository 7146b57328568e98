"""Ranks that are frozen, busy or suspended, and stalled connections."""

import ctypes
import os
import signal
import socket
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from harness import DEADLINE, SHORT_TIMEOUT, assert_works, wait_until
from spawning import until_dropped
from surviving import freeze, keep_reducing

from commlib import CommTimeoutError, PeerLostError
from commlib.status import flight_record

SILENCE = SHORT_TIMEOUT
QUICK = {"heartbeat_timeout": SILENCE}
slow = pytest.mark.silence


def reduce_until_lost(comm, count=1000):
    with pytest.raises(PeerLostError) as caught:
        keep_reducing(comm, count)
    noticed = time.monotonic()
    comm.close()
    return caught.value.ranks, str(caught.value), noticed


def tcp_sockets():
    """Return this process's listening ports, and its connections as pairs of ports."""
    listening, connected = [], set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(descriptor)) as own:
                    if own.family != socket.AF_INET:
                        continue
                    if own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        listening.append(own.getsockname()[1])
                    else:
                        connected.add((own.getsockname()[1], own.getpeername()[1]))
    return listening, connected


@pytest.mark.parametrize(
    ("way", "victim"),
    [("mixed", 3), *(pytest.param(way, 0, marks=slow) for way in ("shm", "tcp", "ucx"))],
)
def test_a_frozen_rank_is_named_by_all_and_learns_it_when_it_wakes(new_job, way, victim):
    # Of eight ranks, two have no link of their own to the victim.
    job = new_job(8, way)
    job.run(assert_works, **QUICK)
    job.start(reduce_until_lost, **QUICK)
    frozen = time.monotonic()
    freeze(job, victim)
    for ranks, message, noticed in job.results(set(range(8)) - {victim}):
        assert ranks == [victim]
        assert f"rank {victim} on {socket.gethostname()} did not respond for 4 s" in message
        assert noticed - frozen > SILENCE / 2

    os.kill(job.pid(victim), signal.SIGCONT)
    [(ranks, message, _)] = job.results([victim])
    assert ranks == [victim]
    assert f"the others excluded this rank, rank {victim}" in message


@slow
def test_a_rank_that_wakes_cannot_exclude_the_others(new_job):
    def work(comm):
        others = comm.split(None if comm.rank == 1 else 0)
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(PeerLostError) as caught:  # noqa: PT012
            comm.barrier()
            # All have entered that one, so the rank that wakes may finish it before it hears.
            assert comm.rank == 1
            comm.barrier()
        assert caught.value.ranks == [1]
        if others:
            os.kill(pids[1], signal.SIGCONT)
            time.sleep(2 * SILENCE)
            assert_works(others)

    job = new_job(4, "tcp")
    pids = [job.pid(rank) for rank in range(4)]
    job.run(work, **QUICK)


def test_a_busy_rank_is_not_lost_even_with_the_gil_held_and_its_socket_full(new_job):
    def work(comm):
        x = np.arange(4_000_000)
        if comm.rank == 0:
            return comm.send(x, 1)
        request = comm.irecv(np.empty_like(x), 0)
        ctypes.PyDLL(None).usleep(int(1.6e6 * SILENCE))
        assert (request.wait() == x).all()

    def overfill(comm):
        # Every message is small enough to be sent unasked, and together they fill the socket.
        if comm.rank == 1:
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as own:
                    own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        comm.barrier()
        if comm.rank == 0:
            comm.send(np.ones(200_000, np.int8), 1)
        else:
            ctypes.PyDLL(None).usleep(int(1.6e6 * SILENCE))
            assert comm.recv(np.empty(200_000, np.int8), 0).all()
        assert_works(comm)

    jobs = [new_job(2, "shm"), new_job(2, "tcp")]
    for job, function in zip(jobs, (work, overfill), strict=True):
        job.start(function, **QUICK)
    for job in jobs:
        job.results()


def test_a_job_that_is_suspended_as_a_whole_goes_on(new_job):
    def enter(comm):
        comm.request = comm.iallreduce(1)
        wait_until(lambda: flight_record()["communicators"][0]["calls"][-1]["number"] == 2)

    settings = {"timeout": 1.5 * SILENCE, **QUICK}
    job = new_job(3, "mixed")
    job.run(assert_works, **settings)
    job.start(enter, [0, 1], **settings)
    job.results([0, 1])
    freeze(job, 0, 1, 2)
    time.sleep(1.6 * SILENCE)
    # Those who wait come first, and have both clocks against the one who is missing.
    for rank in range(3):
        os.kill(job.pid(rank), signal.SIGCONT)
        time.sleep(0.05)
    job.start(enter, [2], **settings)
    job.results([2])
    assert job.run(lambda comm: comm.request.wait(), **settings) == [3] * 3


@slow
def test_the_longest_timeout_holds_for_all(new_job):
    job = new_job(2)
    timeouts = [0.5, float("inf")]

    def run(function):
        for rank, timeout in enumerate(timeouts):
            job.start(function, [rank], heartbeat_timeout=timeout)
        job.results()

    run(assert_works)
    freeze(job, 1)
    time.sleep(2)
    os.kill(job.pid(1), signal.SIGCONT)
    run(assert_works)


def test_a_host_that_is_cut_off_is_named_with_all_its_ranks(new_job, new_cluster):
    first, second, third = new_cluster(3).hosts
    job = new_job(7, hosts=[first, first, second, second, third, third, third])
    job.run(assert_works, **QUICK)
    job.start(reduce_until_lost, **QUICK)
    second.cut()
    for rank, (ranks, message, _) in enumerate(job.results()):
        if rank in (2, 3):
            assert ranks == [0, 1, 4, 5, 6]
            assert "or it is this host that is cut off" in message
        else:
            assert ranks == [2, 3]
            assert "ranks 2-3 on host1 did not respond" in message


def test_a_rank_killed_on_another_host_needs_no_heartbeat(new_job, new_cluster):
    first, second = new_cluster(2).hosts
    never = {"heartbeat_timeout": float("inf")}
    job = new_job(4, hosts=[first, first, second, second])
    job.run(assert_works, **never)
    job.start(reduce_until_lost, **never)
    os.kill(job.pid(2), signal.SIGKILL)
    assert [ranks for ranks, *_ in job.results([0, 1, 3])] == [[2]] * 3


@slow
def test_a_late_rank_on_another_host_is_a_timeout_and_no_rank_failure(new_job, new_cluster):
    def wait(comm):
        with pytest.raises(CommTimeoutError, match="barrier") as caught:
            comm.barrier()
        return caught.value.ranks

    first, second = new_cluster(2).hosts
    settings = {"timeout": 2 * SILENCE, **QUICK}
    job = new_job(4, hosts=[first, first, second, second])
    job.run(assert_works, **settings)
    job.start(wait, [0, 1, 2], **settings)
    assert job.results([0, 1, 2]) == [[3]] * 3
    assert "still waiting for rank 3" in "".join(map(job.stderr, range(3)))


def test_a_link_cut_between_only_two_hosts_names_both_ends(new_job, new_cluster):
    hosts = new_cluster(3).hosts
    job = new_job(3, hosts=hosts)
    job.run(assert_works, **QUICK)
    job.start(reduce_until_lost, **QUICK)
    # Its packets go to a card that does not exist.
    hosts[1].ip(f"neighbour replace {hosts[2].address} lladdr 02:00:00:00:00:01 dev eth0")
    results = job.results()
    assert [ranks for ranks, *_ in results] == [[1, 2], [2], [1]]
    for _, message, _ in results:
        assert "between rank 1 on host1 and rank 2 on host2 was stalled" in message


def drop_unless(host, spared):
    """Drop the TCP packets that leave `host`, except between these pairs of ports."""
    rules = [f"ipproto tcp sport {own} dport {other} table main pref 1" for own, other in spared]
    try:
        host.ip(*(f"rule add {rule}" for rule in [*rules, "ipproto tcp blackhole pref 2"]))
    except RuntimeError as error:
        pytest.skip(f"this kernel cannot route by port: {error}")


@slow
@pytest.mark.parametrize("when", ["open", "new"])
def test_a_blocked_data_connection_is_an_error_though_heartbeats_pass(new_job, new_cluster, when):
    def open_group(comm):
        # Both control links may take a moment longer than start-up.
        time.sleep(SILENCE / 4)
        before = tcp_sockets()[1]
        comm.barrier()
        comm.group = comm.split(0) if when == "open" else None
        return before

    def use_group(comm):
        if when == "open":
            return reduce_until_lost(comm.group)[:2]
        with pytest.raises(PeerLostError) as caught:
            comm.split(0)
        return caught.value.ranks, str(caught.value)

    hosts = new_cluster(2).hosts
    job = new_job(2, hosts=hosts)
    drop_unless(hosts[1], job.run(open_group, **QUICK)[1])
    results = job.run(use_group, **QUICK)
    assert [ranks for ranks, _ in results] == [[1], [0]]
    assert all("though both are alive" in message for _, message in results)


@slow
@pytest.mark.parametrize("peer", ["stays", "has left"])
def test_closing_does_not_wait_for_a_host_that_is_cut_off(new_job, new_cluster, peer):
    hosts = new_cluster(2).hosts
    job = new_job(2, hosts=hosts)
    job.run(assert_works, **QUICK)
    if peer == "has left":
        # So that the end of its data connection never arrives, unlike its notice of leaving.
        before = job.run(lambda _: time.sleep(0.5) or tcp_sockets()[1], **QUICK)[1]
        job.run(lambda comm: setattr(comm, "group", comm.split(0)), **QUICK)
        drop_unless(hosts[1], before)
        job.start(lambda comm: (comm.group.close(), comm.close()), [1], **QUICK)
        job.results([1])
    hosts[1].cut()

    def send_and_close(comm):
        comm = getattr(comm, "group", comm)
        with suppress(PeerLostError):
            comm.send(np.ones(100), 1)
        comm.close()

    job.start(send_and_close, [0], **QUICK)
    job.results([0])


@slow
def test_an_outage_shorter_than_the_timeout_is_survived_even_by_a_dial(new_job, new_cluster):
    hosts = new_cluster(2).hosts
    job = new_job(4, hosts=[hosts[0], hosts[0], hosts[1], hosts[1]])
    job.run(assert_works)
    # With no route every dial fails at once, and there is time for many.
    hosts[0].ip(f"route add unreachable {hosts[1].address}")
    job.start(lambda comm: [comm.alltoall(np.arange(400_000)), assert_works(comm.split(0))])
    time.sleep(3)
    hosts[0].ip(f"route del unreachable {hosts[1].address}")
    job.results()


def test_unauthenticated_clients_from_another_host_are_limited_and_the_job_goes_on(
    new_job, new_cluster
):
    hosts = new_cluster(3).hosts
    job = new_job(2, hosts=hosts[:2])
    port, *_ = job.run(lambda _: tcp_sockets()[0])[1]
    target = hosts[1].address, port

    def intrude(_):
        with ExitStack() as stack:

            def connect():
                return stack.enter_context(socket.create_connection(target, DEADLINE / 2))

            # One more than may be unproven at once: the first is dropped for it.
            idle = [connect() for _ in range(257)]
            assert idle[0].recv(1) == b""
            noisy = connect()
            # Random bytes sometimes look enough like a TLS record to get an alert.
            noisy.sendall(b"\xff" * 80)
            assert until_dropped(noisy) == b""
        connect_and_stay = [socket.create_connection(target) for _ in range(256)]
        return [stranger.detach() for stranger in connect_and_stay]

    new_job(1, hosts=hosts[2:]).run(intrude, connect=False)
    job.run(lambda comm: assert_works(comm.split(0)))


@slow
@pytest.mark.parametrize("way", ["shm", "tcp"])
def test_64_ranks_that_all_dial_each_other_under_load_lose_nobody(new_job, way):
    def work(comm):
        for _ in range(3):
            with comm.split(0) as group:
                rows = group.alltoall(np.full((group.size, 5000), group.rank, np.int32))
                assert (rows[:, 0] == np.arange(group.size)).all()

    def spin(_):
        end = time.monotonic() + DEADLINE
        while time.monotonic() < end:
            pass

    new_job(2 * len(os.sched_getaffinity(0))).start(spin, connect=False)
    job = new_job(64, way)
    job.run(work, heartbeat_timeout=5)
    job.start(reduce_until_lost, heartbeat_timeout=5)
    freeze(job, 37)
    assert [ranks for ranks, *_ in job.results(set(range(64)) - {37})] == [[37]] * 63
