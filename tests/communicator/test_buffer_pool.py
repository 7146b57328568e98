"""The pool of short-lived buffers reuses only what is free, and stays within its limit."""

import gc
import time
from unittest import mock

import numpy as np
import pytest
from mapped_memory import allocated_bytes, mappable_bytes

import commlib
from commlib.communicator import buffer_pool
from commlib.communicator.buffer_pool import REQUESTS_BEFORE_POOLING, SMALLEST, BufferPool

SIZE = 1 << 18


@pytest.fixture(scope="module")
def on_two(pool):
    return lambda fn: pool.on_ranks("shm", 2)(fn)


def warm(buffers, size=SIZE):
    assert not any(buffers.take(size) is not None for _ in range(REQUESTS_BEFORE_POOLING))
    return buffers


def new_pool(comm, limit=100 * SIZE):
    buffers = BufferPool(limit)
    buffers.attach(comm)
    return warm(buffers)


def test_a_buffer_is_reused_when_its_last_view_is_gone(on_two):
    @on_two
    def _(comm):
        buffers = new_pool(comm)
        first = buffers.take(SIZE)
        assert mappable_bytes(first) == first.size == SIZE
        address, view = first.ctypes.data, first.view("float32").reshape(4, -1)[1:][:, 5:]
        del first
        second = buffers.take(SIZE)
        assert not np.shares_memory(second, view)
        del view
        smaller = buffers.take(SIZE - 100)
        assert (smaller.ctypes.data, smaller.size) == (address, SIZE - 100)
        assert buffers.size == 2 * SIZE


def test_a_request_keeps_its_buffer(on_two):
    @on_two
    def _(comm):
        buffers = new_pool(comm)
        request = comm.irecv(buffers.take(SIZE), 1 - comm.rank)
        x = buffers.take(SIZE)
        x[:] = comm.rank
        assert buffers.size == 2 * SIZE
        comm.send(x, 1 - comm.rank)
        assert (request.wait() == 1 - comm.rank).all()


def test_a_full_pool_refuses_and_keeps_what_it_has(on_two):
    @on_two
    def _(comm):
        buffers, places = new_pool(comm, limit=3 * SIZE), set()
        for _ in range(5):
            held = [buffers.empty(SIZE // 4, np.dtype("int32")) for _ in range(5)]
            assert [mappable_bytes(x) for x in held] == [SIZE] * 3 + [0] * 2
            places.update(x.ctypes.data for x in held[:3])
            held.clear()
            assert buffers.take(2 * SIZE) is None
        assert len(places) == 3
        assert all(buffers.take(SMALLEST - 1) is None for _ in range(10))


def test_idle_buffers_are_freed_and_others_are_not(on_two):
    @on_two
    def _(comm):
        buffers = new_pool(comm)
        held = [buffers.take(SIZE) for _ in range(5)]
        del held[1:]
        for minutes in (2, 4):
            with mock.patch("time.monotonic", return_value=time.monotonic() + 60 * minutes):
                assert buffers.take(SIZE) is not None
        assert buffers.size == 2 * SIZE


def test_a_failed_allocation_is_left_to_the_caller(on_two):
    @on_two
    def _(comm):
        assert warm(new_pool(comm, limit=2**62), 2**60).take(2**60) is None


def test_the_pool_serves_a_process_only_while_it_has_peers_that_map(new_job):
    def is_served(**settings):
        with commlib.init(**settings):
            taken = [buffer_pool.pool.take(SIZE) for _ in range(REQUESTS_BEFORE_POOLING + 1)]
        if (x := taken.pop()) is not None:
            x[:] = 1  # It outlives the communicator.
        return x is not None

    def run(rank):
        assert not is_served(transport="tcp")
        assert not is_served(transport="auto", host_id=str(rank))
        assert not is_served(zero_copy="off")
        assert is_served()
        gc.collect()
        assert buffer_pool.pool.size == allocated_bytes() == 0

    new_job(2).run(run, connect=False)
