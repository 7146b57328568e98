"""Failed and slow workers and servers, and bad settings."""

import os
import re
import signal
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import serving
from harness import SHORT_TIMEOUT, wait_until

from commlib import CommTimeoutError, PeerLostError
from commlib.training import basics, collectives
from commlib.training.servers.client import ServerClient
from commlib.training.servers.weights import SharedWeights


def keep_summing(asynchronous, midway):
    """Return the error that ends it."""
    x, shared, deadline = np.zeros(500_000), SharedWeights("weights"), time.monotonic() + 100
    step = (lambda: shared.step([x], [x])) if asynchronous else lambda: allreduce(x)
    step()
    basics.barrier()
    try:
        midway()
        while time.monotonic() < deadline:
            step()
    except PeerLostError as error:
        with pytest.raises(PeerLostError):
            step()
        return error.ranks, str(error)


def allreduce(x):
    return collectives.allreduce([x], outs=[x], op=basics.Sum).wait()[0]


WAYS = [("shm", False), ("mixed", False), ("ucx", False), ("tcp", True)]


@pytest.mark.parametrize(("transport", "asynchronous"), WAYS)
def test_a_failed_server_is_named_everywhere(new_job, transport, asynchronous):
    def work(rank):
        with serving.servers(
            ("one", "two") if transport == "mixed" else ("", ""), asynchronous
        ) as pids:
            found = keep_summing(asynchronous, lambda: rank or os.kill(pids[1], signal.SIGKILL))
        assert rank or serving.statuses() == [1, -signal.SIGKILL]
        return found

    job = new_job(3, transport)
    found = job.run(work, connect=False)
    (lost,) = found[0][0]
    assert lost in (3, 4)
    for ranks, message in found:
        assert ranks == [lost]
        assert f"rank {lost} died" in message
        assert "the servers (ranks 3-4)" in message
    assert f"commlib server: PeerLostError: rank {lost} died" in job.stderr(0)


@pytest.mark.parametrize(("transport", "asynchronous"), WAYS[1::2])
def test_a_failed_worker_is_named_everywhere(new_job, transport, asynchronous):
    def work(rank):
        with serving.servers(asynchronous=asynchronous):
            found = keep_summing(asynchronous, lambda: rank == 2 and os._exit(9))
        assert rank or serving.statuses() == [1, 1]
        return found[0]

    job = new_job(3, transport)
    job.start(work, connect=False)
    assert job.results([0, 1]) == [[2], [2]]
    assert job.stderr(0).count("commlib server: PeerLostError: rank 2 died") == 2


@pytest.mark.parametrize("leaver", [0, 2])
def test_a_worker_that_leaves_early_is_named_and_not_a_server(new_job, leaver):
    def work(rank):
        with serving.servers():
            allreduce(np.ones(50_000))
            if rank != leaver:
                time.sleep(0.7 * rank)  # so that one hears of it after the other has left too
                with pytest.raises(PeerLostError) as caught:
                    allreduce(np.ones(50_000))
                assert max(caught.value.ranks) < 3, caught.value

    new_job(3).run(work, connect=False)


def test_a_frozen_server_is_dropped_after_the_heartbeat_timeout(new_job):
    def work(rank):
        os.environ["COMMLIB_HEARTBEAT_TIMEOUT"] = str(SHORT_TIMEOUT)
        with serving.servers(("",)) as (pid,):
            try:
                return keep_summing(False, lambda: rank or os.kill(pid, signal.SIGSTOP))[0]
            finally:
                if rank == 0:
                    os.kill(pid, signal.SIGKILL)

    assert new_job(2, "tcp").run(work, connect=False) == [[2], [2]]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_slow_worker_does_not_grow_a_servers_memory(new_job, transport):
    def peak(pid):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10

    def work(rank):
        with serving.servers(("",)) as (pid,):
            allreduce(np.ones(2_000_000, "float32"))
            before, client = peak(pid), basics.global_process_set.negotiator().servers

            def with_a_pause(chunks):
                for number, chunk in enumerate(chunks):
                    time.sleep(0.5 * (number == 20))
                    yield chunk

            if rank == 1:
                client.stream = lambda tag, chunks: ServerClient.stream(
                    client, tag, with_a_pause(chunks)
                )
            tensors = [np.ones(12_000_000, "float32") for _ in range(2)]
            for operation in [collectives.allreduce([x], outs=[x]) for x in tensors]:
                assert (operation.wait()[0] == 1).all()
            return peak(pid) - before

    assert max(new_job(2, transport).run(work, connect=False)) < 12 << 20


def test_a_worker_that_stops_halfway_is_a_timeout(new_job, tmp_path):
    def work(rank):
        with serving.servers(("",)):
            client = basics.global_process_set.negotiator().servers
            if rank:
                client.stream = lambda *_: wait_until((tmp_path / "over").exists)
                allreduce(np.ones(100_000))
            else:
                client._timeout = 0.2
                with pytest.raises(CommTimeoutError, match="the server that is rank 2"):
                    allreduce(np.ones(100_000))
                (tmp_path / "over").touch()

    new_job(2).run(work, connect=False)


@pytest.mark.parametrize(
    ("everyones", "rank_1s", "words"),
    [
        ({}, {"COMMLIB_SERVERS": "2"}, r"rank 0: 0 servers, synchronous.*; rank 1: 2 servers"),
        ({"COMMLIB_SERVERS": "1"}, {"COMMLIB_ASYNC": "1"}, "rank 1: 1 servers, asynchronous"),
        ({}, {"COMMLIB_SERVERS": "many"}, "on rank 1, COMMLIB_SERVERS must be an integer"),
        ({"BYTEPS_ENABLE_ASYNC": "1"}, {}, "this job has none"),
        ({"COMMLIB_SERVERS": "1"}, {}, "set COMMLIB_SERVER_ADDRESS"),
        ({"COMMLIB_SERVERS": "1", "COMMLIB_SERVER_ADDRESS": "127.0.0.1"}, {}, "must be HOST:PORT"),
    ],
)
def test_a_bad_setting_is_named_on_every_rank(pool, everyones, rank_1s, words):
    @pool.on_ranks("shm", 2, connect=False)
    def _(rank):
        variables = everyones | (rank_1s if rank else {})
        with mock.patch.dict(os.environ, variables), pytest.raises(ValueError, match=words):
            basics.init()
        assert not basics.is_initialized()
