"""Ranks that were not running for a while: they change nobody's memory, and miss no message."""

import ctypes
import os
import signal
import time
from unittest import mock

import numpy as np
import pytest
from harness import SHORT_TIMEOUT, assert_same, call, sample, wait_until
from spawning import state_of

from commlib import CommError, PeerLostError


def freeze_on_touching(array):
    """Stop this process when it first reads the array, and let it read when it is continued."""
    global _handler
    libc, pages = ctypes.CDLL(None), (ctypes.c_void_p(array.ctypes.data), array.nbytes)

    def on_fault(_):
        os.kill(os.getpid(), signal.SIGSTOP)
        libc.mprotect(*pages, 3)

    _handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(on_fault)
    libc.signal(signal.SIGSEGV, _handler)
    assert libc.mprotect(*pages, 0) == 0


@pytest.mark.parametrize("blocking", [True, False])
def test_a_rank_that_wakes_inside_an_allreduce_changes_no_survivors_array(new_job, blocking):
    def reduce(comm):
        pids = comm.allgather_object(os.getpid())
        x = comm.empty(1_000_003, "float32")
        x[:] = 1
        # The edges of `out` share their pages with values that must be kept.
        out = x[5:-5] if blocking else comm.empty(x.size, x.dtype)[5:-5]
        if comm.rank == 2:
            freeze_on_touching(x)
            with pytest.raises(CommError):
                comm.allreduce(x[5:-5], out=out)
            os._exit(0)
        with pytest.raises(PeerLostError):
            call(comm, "allreduce", blocking, x[5:-5], out=out)
        survivors = comm.shrink()
        out[:] = 100
        survivors.barrier()
        if comm.rank == 0:
            os.kill(pids[2], signal.SIGCONT)
        wait_until(lambda: state_of(pids[2]) is None)
        assert_same(out, np.full(out.size, 100, "float32"))
        assert (x[:5] == 1).all()
        assert (x[-5:] == 1).all()
        assert (survivors.allreduce(out, out=out) == 200).all()

    job = new_job(3)
    job.start(reduce, heartbeat_timeout=SHORT_TIMEOUT)
    job.results([0, 1])


def test_an_external_back_end_is_never_given_the_callers_memory_to_write(pool):
    @pool.on_ranks("gloo", 3)
    def _(comm):
        from commlib.communicator.backends import torch_backend

        x, out = np.ones(3000, "float32"), np.ones(9000, "float32")
        with mock.patch.object(torch_backend, "_tensor", wraps=torch_backend._tensor) as given:
            comm.allreduce(x, out=x)
            comm.allgather(x.copy(), out=out)
            comm.alltoall(out.copy(), out=out)
            comm.broadcast(x.copy() if comm.rank == 0 else x)
        assert given.call_count == 6
        for arguments in given.call_args_list:
            assert not any(np.shares_memory(arguments.args[0], each) for each in (x, out))
        assert (out == 3).all()


@pytest.mark.parametrize("way", ["shm", "tcp"])
def test_messages_outlive_a_sender_that_ends_without_closing(new_job, way):
    def exchange(comm):
        messages = [sample(100, "float32", i) for i in range(8)]
        pid = comm.broadcast_object(os.getpid())
        if comm.rank == 0:
            for x in messages:
                comm.send(x, 1)
            os._exit(0)
        wait_until(lambda: state_of(pid) is None)
        for x in messages:
            time.sleep(0.1)
            assert_same(comm.recv(np.empty_like(x), 0), x)
        with pytest.raises(PeerLostError, match="rank 0 died"):
            comm.recv(np.empty(1), 0)

    job = new_job(2, way)
    job.start(exchange)
    job.results([1])
