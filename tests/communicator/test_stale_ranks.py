"""Ranks that were not running for a while: they change nobody's memory, and miss no message."""

import ctypes
import mmap
import os
import signal
import threading
import time
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
from harness import SHORT_TIMEOUT, assert_same, call, sample, wait_until
from mapped_memory import CALLS, CALLS_TO_PROMOTE, Case, addresses, mappings, overlap
from spawning import state_of

from commlib import CommError, PeerLostError


def freeze_on_access(spans, allowed=0):
    """Stop this process at its first other access to these pages, and allow all once it goes on."""
    global _handler
    libc = ctypes.CDLL(None)
    pages = [(ctypes.c_void_p(span.start), ctypes.c_size_t(len(span))) for span in spans]

    def on_fault(_):
        os.kill(os.getpid(), signal.SIGSTOP)
        for each in pages:
            libc.mprotect(*each, mmap.PROT_READ | mmap.PROT_WRITE)

    _handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(on_fault)
    libc.signal(signal.SIGSEGV, _handler)
    for each in pages:
        assert libc.mprotect(*each, allowed) == 0


@pytest.mark.parametrize("blocking", [True, False])
def test_a_rank_that_wakes_inside_an_allreduce_changes_no_survivors_array(new_job, blocking):
    def reduce(comm):
        pids = comm.allgather_object(os.getpid())
        x = comm.empty(1_000_003, "float32")
        x[:] = 1
        # The edges of `out` share their pages with values that must be kept.
        out = x[5:-5] if blocking else comm.empty(x.size, x.dtype)[5:-5]
        if comm.rank == 2:
            freeze_on_access([addresses(x)])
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


def unmappable(shape, dtype):
    return np.frombuffer(bytearray(np.empty(shape, dtype)), dtype)


@pytest.mark.parametrize(
    ("memory", "then"),
    [
        ("empty", "freed"),
        ("promoted", "kept"),
        pytest.param("empty", "kept", marks=pytest.mark.thorough),
        pytest.param("promoted", "freed", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize("mapped", ["inputs", "outputs", "both"])
@pytest.mark.parametrize("name", CALLS)
def test_a_rank_that_wakes_in_the_middle_of_a_call_changes_no_survivor(
    new_job, tmp_path, name, mapped, memory, then
):
    """Rank 2 freezes as it first writes to a peer's tensor, or with both mapped as it reads one."""
    has_finished = (tmp_path / "finished").exists

    def run(comm):
        pid = comm.broadcast_object(os.getpid(), root=2)
        is_root = name in {"inputs": ["gather"], "outputs": ["broadcast", "scatter"]}.get(
            mapped, []
        )
        case = Case.of(comm, name, 100_001, root=2 if is_root else 0)
        new = comm.empty if memory == "empty" else np.empty
        x, out = case.buffers(*(unmappable if mapped == k else new for k in ("outputs", "inputs")))
        case.check(comm, x, out)
        for _ in range(CALLS_TO_PROMOTE if memory == "promoted" else 0):
            case.call(comm, x, out)
        comm.barrier()
        if comm.rank == 2:
            return freeze_in(comm, case, x, out)

        def give_up():
            wait_until(lambda: state_of(pid) == "T" or has_finished())
            comm._break("rank 2 is frozen")

        (watcher := threading.Thread(target=give_up)).start()
        with suppress(CommError):  # A rank that needs nothing from rank 2 may finish.
            case.check(comm, x, out, blocking=comm.rank == (then == "kept"))
        watcher.join()
        if then == "freed":
            del x, out
            x, out = case.buffers(comm.empty, comm.empty)
        comm.tensors = [each for each in (x, out) if each is not None]
        for each in comm.tensors:
            each[:] = 100
        return state_of(pid) == "T"

    def freeze_in(comm, case, x, out):
        own = [addresses(each) for each in (x, out) if each is not None]
        of_peers = [m for m in mappings() if not any(overlap(m, span) for span in own)]
        freeze_on_access(of_peers, allowed=0 if mapped == "both" else mmap.PROT_READ)
        with suppress(CommError):  # It must not take what the others have written since.
            if name != "send":
                case.check(comm, x, out)
            elif mapped == "outputs":  # Only a blocking call is sure to run on this thread.
                comm.send(x, 0)
            else:
                assert_same(comm.recv(out, 1), case.expected)
        (tmp_path / "finished").touch()

    job = new_job(3)
    job.start(run)
    was_frozen = all(job.results([0, 1]))
    os.kill(job.pid(2), signal.SIGCONT)
    job.results([2])
    if not was_frozen:
        assert mapped == "inputs" or (name, mapped) == ("reduce_scatter", "outputs")
        pytest.skip("this call writes to no peer's tensor")
    job.start(lambda comm: all((each == 100).all() for each in comm.tensors), [0, 1])
    assert job.results([0, 1]) == [True, True]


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
