"""Which ordinary arrays move to memory that peers can map, when, and how much of them."""

import ctypes
import importlib.util
import logging
import mmap
import os
import pickle
import re
import struct
import weakref
from pathlib import Path

import numpy as np
import pytest
from harness import assert_same, sample, wait_until
from mapped_memory import (
    CALLS_TO_PROMOTE,
    SMALLEST,
    allocated_bytes,
    mappable_bytes,
    promoted_bytes,
    use,
    whole_pages,
)

COUNT = 100_003
MIB = 1 << 20


@pytest.fixture(scope="module")
def on_two(pool):
    return lambda fn: pool.on_ranks("shm", 2)(fn)


def values(count=COUNT):
    return sample(count, "int32").copy()


def is_promoted(x):
    return mappable_bytes(x) == len(whole_pages(x)) > 0


class Subclass(np.ndarray):
    pass


SOURCES = {
    "numpy.empty": lambda comm: np.empty(COUNT, "int32"),
    "numpy.zeros": lambda comm: np.zeros(COUNT, "int32"),
    "the smallest": lambda comm: np.empty(SMALLEST // 4, "int32"),
    "a view of a view": lambda comm: np.empty((3, COUNT), "float32")[1].view("int32"),
    "a view of records": lambda comm: np.empty(COUNT, "i4,i4").view("int32"),
    "a subclass": lambda comm: Subclass(COUNT, "int32"),
    # It is equal to NumPy's own object for int32, but is another.
    "an unpickled dtype": lambda comm: np.empty(COUNT, pickle.loads(pickle.dumps(np.dtype("i4")))),
    "a result": lambda comm: comm.allreduce(np.zeros(COUNT, "int32")),
}


@pytest.mark.parametrize("source", SOURCES)
def test_an_array_is_untouched_until_the_call_that_promotes_it(on_two, source):
    @on_two
    def _(comm):
        x, before = SOURCES[source](comm), promoted_bytes()
        x[:] = values(x.size)
        address = x.ctypes.data
        use(comm, x, CALLS_TO_PROMOTE - 2)  # A result has had one call already.
        assert (mappable_bytes(x), promoted_bytes()) == (0, before)
        use(comm, x, 2)
        assert is_promoted(x)
        assert promoted_bytes() - before == len(whole_pages(x))
        assert x.ctypes.data == address
        assert_same(np.asarray(use(comm, x, 2)), values(x.size))


def test_only_the_slice_that_is_used_is_promoted(on_two):
    @on_two
    def _(comm):
        whole = values()
        part = use(comm, whole[20_001:70_001])
        assert mappable_bytes(whole) == len(whole_pages(part))
        assert_same(whole, values())
        assert is_promoted(use(comm, whole, CALLS_TO_PROMOTE + 2))
        assert_same(whole, values())


def test_new_arrays_at_one_address_are_not_taken_for_one_array(on_two):
    @on_two
    def _(comm):
        places = set()
        for _ in range(10 * CALLS_TO_PROMOTE):
            x = use(comm, np.ones(COUNT, "int32"), 2)
            assert promoted_bytes() == 0
            places.add(x.ctypes.data)
            del x
        assert len(places) < 10


def test_a_promoted_array_behaves_as_before(on_two):
    @on_two
    def _(comm):
        x, plain = use(comm, values()), values()
        assert is_promoted(x)
        assert (x.flags, x.base) == (plain.flags, None)
        assert pickle.dumps(x) == pickle.dumps(plain)
        for size in (COUNT + 1, 50 * COUNT, COUNT // 3, 0):
            # With its check of references, which would count one that commlib kept.
            x.resize(size)
            plain.resize(size)
            assert_same(x, plain)
            assert promoted_bytes() == mappable_bytes(x)
            if 0 < size < 2 * COUNT:
                assert is_promoted(use(comm, x))
        is_alive = weakref.ref(x)
        del x
        assert is_alive() is None


@pytest.mark.parametrize("source", ["promoted", "empty"])
def test_memory_is_returned_at_once_though_a_peer_maps_it(on_two, source):
    @on_two
    def _(comm):
        before = allocated_bytes()
        x = (comm.empty if source == "empty" else np.empty)(4 * MIB, "int8")
        x[:] = 1
        use(comm, x, CALLS_TO_PROMOTE + 2)
        assert allocated_bytes() - before >= 4 * MIB - 2 * mmap.PAGESIZE
        view = x[-10:]
        del x
        assert allocated_bytes() > before
        del view
        assert (allocated_bytes(), promoted_bytes()) == (before, 0)


def test_memory_that_was_promoted_is_ordinary_for_its_next_owner(on_two):
    @on_two
    def _(comm):
        for count in (COUNT, COUNT, 40_000):  # with a mapping of their own, and then from the heap
            assert is_promoted(use(comm, values(count)))
            zeros = np.zeros(count, "int32")
            assert not zeros.any()
            assert not mappable_bytes(zeros)


def test_the_log_says_what_is_promoted_and_mapped(new_job):
    def run(comm):
        logging.basicConfig(level=logging.DEBUG)
        use(comm, values(), CALLS_TO_PROMOTE + 2)
        comm.close()

    job = new_job(2)
    job.run(run, log_level="debug")
    wait_until(lambda: re.search(r"promoted \d+ bytes", job.stderr(0)))
    wait_until(lambda: re.search(r"mapped \d+ bytes of rank 1", job.stderr(0)))


# ---- Never promoted ----


def from_torch(_):
    import torch

    return torch.empty(COUNT, dtype=torch.int32).numpy()


def locked(_):
    x = np.empty(COUNT, "int32")
    libc = ctypes.CDLL(None, use_errno=True)
    # One page in the middle is enough.
    page = ctypes.c_void_p(whole_pages(x).start + mmap.PAGESIZE)
    assert libc.mlock(page, mmap.PAGESIZE) == 0, os.strerror(ctypes.get_errno())
    return x


UNFIT = {
    "numpy.memmap": lambda path: np.memmap(path, "int32", "w+", shape=COUNT).view(np.ndarray),
    "shared mmap": lambda _: np.frombuffer(mmap.mmap(-1, 4 * COUNT), "int32"),
    "private mmap": lambda _: np.frombuffer(mmap.mmap(-1, 4 * COUNT, mmap.MAP_PRIVATE), "int32"),
    "bytearray": lambda _: np.frombuffer(bytearray(4 * COUNT), "int32"),
    "ctypes": lambda _: np.ctypeslib.as_array((ctypes.c_int32 * COUNT)()),
    "PyTorch": from_torch,
    "locked": locked,
    "too small": lambda _: np.empty(COUNT, "int32")[: SMALLEST // 4 - 1],
    "strided": lambda _: np.empty(2 * COUNT, "int32")[::2],
}


@pytest.mark.parametrize("kind", UNFIT)
def test_memory_that_is_never_promoted(on_two, tmp_path, kind):
    if kind == "PyTorch" and not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed")

    @on_two
    def _(comm):
        x = UNFIT[kind](tmp_path / str(comm.rank))
        x[:] = values(x.size)
        try:
            use(comm, x, 3 * CALLS_TO_PROMOTE)
        finally:
            ctypes.CDLL(None).munlockall()
        assert (mappable_bytes(x), promoted_bytes()) == (0, 0)
        assert_same(x, values(x.size))


def open_a_device():
    """A driver may have registered any page for DMA, and commlib cannot ask which."""
    for name in ("/dev/fuse", "/dev/net/tun", "/dev/loop-control"):
        if os.path.exists(name):
            return os.open(name, os.O_PATH)  # which needs no permission, and runs no driver
    return None


def new_ring():
    io_uring_setup = 425
    return ctypes.CDLL(None).syscall(io_uring_setup, 1, ctypes.create_string_buffer(120))


def pin_a_page():
    """Register a buffer with io_uring, which pins it as an RDMA card's driver would."""
    libc, ring, register, register_buffers = ctypes.CDLL(None), new_ring(), 427, 0
    page = libc.valloc
    page.restype = ctypes.c_void_p
    vector = struct.pack("PN", page(mmap.PAGESIZE), mmap.PAGESIZE)
    return None if libc.syscall(register, ring, register_buffers, vector, 1) else ring


@pytest.mark.parametrize("prepare", [open_a_device, pin_a_page])
def test_a_process_that_may_use_dma_promotes_nothing(new_job, prepare):
    @new_job(2).run
    def promoted(comm):
        is_ready = comm.rank == 0 or prepare() is not None
        x = use(comm, values(), 3 * CALLS_TO_PROMOTE)
        assert_same(x, values())
        return mappable_bytes(x) > 0 if is_ready else None

    if promoted[1] is None:
        pytest.skip(f"this machine does not let a test {prepare.__name__.replace('_', ' ')}")
    assert promoted == [True, False]


def test_terminals_plain_devices_and_a_ring_with_no_buffers_do_not_prevent_promotion(new_job):
    @new_job(2).run
    def _(comm):
        os.openpty()
        for name in ("null", "zero", "random", "urandom"):
            os.open(f"/dev/{name}", os.O_RDONLY)
        new_ring()
        assert is_promoted(use(comm, values()))


# ---- Caps ----


def test_one_call_promotes_at_most_64_mib_of_a_tensor(on_two):
    @on_two
    def _(comm):
        x = np.full(66 * MIB, 3, "int8")
        assert 60 * MIB < mappable_bytes(use(comm, x)) <= 64 * MIB
        assert is_promoted(use(comm, x, 2))
        assert x.min() == x.max() == 3


@pytest.mark.thorough
def test_a_process_promotes_at_most_4096_ranges(new_job):
    @new_job(2).run
    def _(comm):
        arrays, counts = [np.full(SMALLEST, n % 100, "int8") for n in range(4200)], []
        for x in arrays:
            use(comm, x)
            counts.append(promoted_bytes())
        assert len(set(counts)) == 4096
        assert all((x == n % 100).all() for n, x in enumerate(arrays))
        del arrays[:10]
        assert is_promoted(use(comm, values()))


@pytest.mark.thorough
def test_a_process_promotes_at_most_4_gib_or_an_eighth_of_the_host(new_job):
    memory = Path("/proc/meminfo").read_text()
    total, free = (
        1024 * int(re.search(rf"Mem{n}:\s*(\d+)", memory)[1]) for n in ("Total", "Available")
    )
    cap = min(4 << 30, total // 8)
    if free < 2 * cap:
        pytest.skip(f"needs {2 * cap >> 20} MiB free")

    @new_job(2).run
    def _(comm):
        arrays = []
        for n in range(cap // (32 * MIB) + 3):
            x = arrays[0] if comm.rank and arrays else np.empty(32 * MIB, "int8")
            x[:] = n % 100
            arrays.append(use(comm, x))
        if comm.rank == 0:
            assert cap - 32 * MIB <= promoted_bytes() <= cap
            assert all(x.min() == x.max() == n % 100 for n, x in enumerate(arrays))
