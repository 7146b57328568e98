"""What the shared tests cannot see of the transport, on UCX's shared memory and on its TCP."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from harness import assert_same, assert_works, sample, wait_until
from interrupts import when_blocked
from spawning import Spawner
from ucx.scenarios import every_collective, kill_in_mid_call

from commlib import CommError


@pytest.fixture(params=["sm", "tcp"])
def ucx_job(new_job, request):
    def start(size, **variables):
        variables["UCX_TLS"] = f"self,{request.param}"
        job = new_job(size, "ucx")
        job.run(lambda _: os.environ.update(variables), connect=False)
        return job

    return start


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.parametrize("rendezvous_from", ["auto", "0", "inf"])
def test_any_of_ucxs_protocols_will_do(ucx_job, rendezvous_from):
    job = ucx_job(3, UCX_RNDV_THRESH=rendezvous_from)
    job.run(lambda comm: [every_collective(comm, count) for count in (0, 1, 3000, 700_000)])


def test_a_killed_rank_is_named_within_a_second(ucx_job):
    job = ucx_job(3)
    assert kill_in_mid_call(job, 1) < 1
    assert job.stderr(0) + job.stderr(2) == ""


def test_data_that_nobody_has_asked_for_is_bounded(ucx_job):
    count, tags = 1500, 3

    @ucx_job(2).run
    def growth(comm):
        messages = sample((count, 1024), "int64")
        received = np.ones_like(messages)
        before = resident()
        if comm.rank == 0:
            requests = [comm.isend(x, 1, i % tags) for i, x in enumerate(messages)]
        # Rank 1 reads all that comes its way while it waits here.
        comm.barrier()
        comm.barrier()
        grown = resident() - before
        if comm.rank == 0:
            return all(request.wait() is None for request in requests)
        for tag in reversed(range(tags)):
            for request in [comm.irecv(x, 0, tag) for x in received[tag::tags]]:
                request.wait()
        assert_same(received, messages)
        return grown / messages.nbytes

    assert growth[1] < 0.4  # Over UCX's TCP it is about 0.25, and with no bound 1.


def test_an_early_sender_of_a_large_tensor_is_held_back(ucx_job):
    @ucx_job(3, UCX_RNDV_THRESH="inf").run
    def growth(comm):
        x, out = np.ones(32 << 20, np.uint8), np.ones(96 << 20, np.uint8)
        before = resident()
        # The root takes one rank's tensor after the other's.
        comm.gather(x, out=out if comm.rank == 0 else None)
        return (resident() - before) / x.nbytes

    assert growth[0] < 0.25


def test_credit_comes_back(ucx_job, tmp_path):
    @ucx_job(2).run
    def _(comm):
        x = sample(8192, "uint8")
        # Many windows' worth, and each burst must be sent before any of it is received.
        for burst in range(12):
            if comm.rank == 0:
                for _ in range(10):
                    comm.send(x, 1)
                (tmp_path / str(burst)).touch()
            else:
                wait_until((tmp_path / str(burst)).exists)
                for _ in range(10):
                    assert_same(comm.recv(np.empty_like(x), 0), x)
            comm.barrier()


def test_a_first_send_needs_no_call_of_its_receiver(ucx_job, tmp_path):
    # Start-up connects only the ranks that are a power of two apart.
    @ucx_job(6).run
    def _(comm):
        if comm.rank == 0:
            comm.send(7, 3)
            comm.close()
            (tmp_path / "closed").touch()
        if comm.rank == 3:
            wait_until((tmp_path / "closed").exists)
            assert comm.recv(np.empty((), np.int64), 0) == 7


def test_closing_takes_back_a_buffer_from_a_frozen_peer(ucx_job):
    count = 128 << 20

    def receive_and_close(comm):
        out = np.zeros(count, np.uint8)
        request = comm.irecv(out, 1)
        wait_until(lambda: out[0])
        os.kill(sender, signal.SIGSTOP)
        closing = when_blocked(comm.close)
        with pytest.raises(CommError, match="closed"):
            request.wait()
        arrived = np.count_nonzero(out)
        os.kill(sender, signal.SIGCONT)
        closing.join()
        time.sleep(0.2)
        assert np.count_nonzero(out) == arrived

    def send(comm):
        with pytest.raises(CommError, match="rank 0"):
            comm.send(np.broadcast_to(np.uint8(1), count), 0)

    job = ucx_job(2)
    job.run(assert_works)
    sender = job.pid(1)
    job.start(receive_and_close, [0])
    job.start(send, [1])
    job.results()


def test_the_process_is_left_as_it_was(tmp_path):
    script = """
        import commlib, numpy as np, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's, on a fork with threads
        def caught(task="/proc/self"):
            fields = dict(line.split(":", 1) for line in open(f"{task}/status"))
            # The C library takes the numbers above these for its threads.
            return [int(fields[name], 16) & 0x7FFFFFFF for name in ("SigCgt", "SigBlk")]
        before, threads = caught(), set(Path("/proc/self/task").iterdir())
        with commlib.init() as comm:
            comm.allreduce(np.ones(1_000_000))
            assert caught() == before, (caught(), before)
            started = set(Path("/proc/self/task").iterdir()) - threads
            assert all(caught(task)[1] & 1 << signal.SIGINT - 1 for task in started)
            maps = Path("/proc/self/maps").read_text()
            assert "libuct.so" in maps and "libuct_cma" not in maps
            if (child := os.fork()) == 0:
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            comm.barrier()
    """
    with Spawner(tmp_path) as spawn:
        ranks = [spawn.by_hand(script, rank, 2, COMMLIB_TRANSPORT="ucx") for rank in range(2)]
        assert [rank.finish().err + rank.out for rank in ranks] == ["", ""]


def test_the_users_variables_win(new_job):
    job = new_job(2, "ucx")
    job.run(lambda _: os.environ.update(UCX_NET_DEVICES="lo,nonesuch"), connect=False)
    job.run(assert_works)
    assert "commlib warning (rank 0): UCX: " in job.stderr(0)
    assert "nonesuch" in job.stderr(0)
