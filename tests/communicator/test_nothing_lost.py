"""Data and errors that could vanish without a word."""

import os
import resource
import time

import numpy as np
import pytest
from harness import SHORT_TIMEOUT, assert_same, assert_works, sample, wait_until
from spawning import Spawner

from commlib import CommTimeoutError, MismatchError, StillPendingError


@pytest.mark.parametrize("receive_pending", [False, True])
def test_sends_outlive_a_sender_that_closes_long_before_they_are_read(
    new_job, transport, receive_pending
):
    def exchange(comm):
        messages = [sample(2000, "float32", i) for i in range(30)]
        if comm.rank == 0:
            for x in messages:
                comm.send(x, 1)
            if receive_pending:
                comm.irecv(np.empty(1), 1)
            comm.close()
        else:
            time.sleep(1.2)
            for x in messages:
                assert_same(comm.recv(np.empty_like(x), 0), x)

    new_job(2, transport).run(exchange)


def test_a_polling_loop_can_tell_the_real_timeout_from_its_own(new_job, transport):
    def poll(comm):
        if comm.rank:
            return None
        request, polls = comm.ibarrier(), 0
        while polls < 1000:
            try:
                request.wait(0.1)
            except StillPendingError:
                polls += 1
            except CommTimeoutError as error:
                return polls > 0, error.ranks

    assert new_job(2, transport).run(poll, timeout=SHORT_TIMEOUT)[0] == (True, [1])


def test_a_mismatch_in_a_dropped_request_is_printed(new_job):
    def drop(comm):
        comm.iallreduce(np.ones(1 + comm.rank))
        comm.barrier()
        comm.close()

    job = new_job(2)
    job.run(drop)
    assert "nobody waited for" in job.stderr(0)
    assert "float64[2]" in job.stderr(0)


def test_a_message_that_a_dropped_request_took_is_printed(new_job):
    def drop(comm):
        if comm.rank == 0:
            comm.send_object("result", 1, tag=7)
        else:
            wait_until(comm.irecv_object(0, tag=7).done)
        comm.barrier()
        comm.close()

    job = new_job(2)
    job.run(drop)
    assert "nobody waited for took the message of rank 0 with tag 7" in job.stderr(1)


def test_ctrl_c_while_a_tensor_is_fetched_waits_for_nobody(new_job, tmp_path):
    class Interrupted:
        def __dlpack__(self):
            raise KeyboardInterrupt

    def reduce(comm):
        if comm.rank == 0:
            with pytest.raises(KeyboardInterrupt):
                comm.allreduce(Interrupted())
            (tmp_path / "raised").touch()
        else:
            wait_until((tmp_path / "raised").exists)
            with pytest.raises(MismatchError, match="KeyboardInterrupt"):
                comm.allreduce(1.0)
        assert_works(comm)

    new_job(2).run(reduce)


def test_a_brief_shortage_of_descriptors_breaks_nothing(new_job):
    def send_during_shortage(comm):
        # Start-up connects only the ranks that are a power of two apart.
        if comm.rank == 3:
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            lowest_free = os.dup(0)
            os.close(lowest_free)
            resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, limits[1]))
        comm.barrier()
        if comm.rank == 0:
            comm.send(7, 3)
        if comm.rank == 3:
            time.sleep(0.5)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            assert comm.recv(np.empty((), np.int64), 0) == 7
        assert_works(comm)

    new_job(6, "tcp").run(send_during_shortage)


def test_a_spawned_child_cannot_join_as_its_parent(tmp_path):
    (tmp_path / "train.py").write_text(
        "import multiprocessing, commlib\n"
        "comm = commlib.init()\n"
        "if __name__ == '__main__':\n"
        "    child = multiprocessing.get_context('spawn').Process(target=print)\n"
        "    child.start()\n"
        "    child.join()\n"
        "    print(child.exitcode, comm.allreduce(1))\n"
    )
    script = f"import runpy; runpy.run_path({str(tmp_path / 'train.py')!r}, run_name='__main__')"
    with Spawner(tmp_path) as spawn:
        for rank in [spawn.by_hand(script, rank, 2) for rank in range(2)]:
            ended = rank.finish()
            assert ended.out == "1 2\n"
            assert "__main__" in ended.err.splitlines()[-1]
