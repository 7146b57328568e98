"""Every call reads and writes mapped memory directly, and stages where that is refused."""

import functools
import math
import mmap
import os
import resource
import signal
import time
from contextlib import suppress

import numpy as np
import pytest
import seccomp_filter
from mapped_memory import (
    CALLS,
    CALLS_TO_PROMOTE,
    Case,
    direct_bytes,
    mappable_bytes,
    mappings,
    promoted_bytes,
    use,
)

import commlib

ROWS = 170_001  # so that a fifth of them is large enough to be mapped


def mapped(comm, shape, dtype):
    """Return a slice of an array from `empty`, at an offset that differs by rank."""
    return comm.empty(math.prod(shape) + 1001 * comm.rank, dtype)[1001 * comm.rank :].reshape(shape)


def bytes_moved_directly(comm, name, for_x, for_out, warm_up=1):
    """Return the bytes that all ranks of one call read or wrote in each other's tensors."""
    case = Case.of(comm, name, ROWS, root=comm.size - 1)
    x, out = case.buffers(for_x, for_out)
    for _ in range(warm_up):
        case.check(comm, x, out)
    comm.barrier()
    before = direct_bytes()
    case.check(comm, x, out)
    comm.barrier()
    return comm.allreduce(direct_bytes() - before)


@pytest.mark.parametrize("memory", ["both", "input", "output", "promoted"])
@pytest.mark.parametrize("size", [2, 3])
def test_each_call_uses_mapped_memory_directly(pool, size, memory):
    @pool.on_ranks("shm", size)
    def moved(comm):
        new = functools.partial(mapped, comm)
        allocators = {
            "both": (new, new),
            "input": (new, np.empty),
            "output": (np.empty, new),
            "promoted": (np.empty, np.empty, CALLS_TO_PROMOTE + 1),
        }
        # Each rank writes its own share of a reduce_scatter, so no peer has a use for that output.
        names = [name for name in CALLS if (name, memory) != ("reduce_scatter", "output")]
        return {name: bytes_moved_directly(comm, name, *allocators[memory]) for name in names}

    # No call moves less than one rank's share, of which the pages at each end may be staged.
    least = 4 * ROWS // size - 3 * 4096
    assert {name: count for name, count in moved[0].items() if count < least} == {}


def test_an_allreduce_of_a_few_whole_pages_is_direct(pool):
    @pool.on_ranks("shm", 2)
    def _(comm):
        case, before = Case.of(comm, "allreduce", max(4096, mmap.PAGESIZE)), direct_bytes()
        case.check(comm, *case.buffers(comm.empty, comm.empty))
        assert direct_bytes() > before


def test_ordinary_arrays_are_not_used_directly_at_first(pool):
    @pool.on_ranks("shm", 2)
    def moved(comm):
        return [bytes_moved_directly(comm, name, np.empty, np.empty) for name in CALLS]

    assert moved[0] == [0] * len(CALLS)


def test_a_group_uses_memory_from_another_communicator_directly(pool):
    @pool.on_ranks("shm", 3)
    def _(comm):
        new = functools.partial(mapped, comm)
        if group := comm.split(0 if comm.rank else None, key=-comm.rank):
            with group:
                assert [n for n in CALLS if not bytes_moved_directly(group, n, new, new)] == []


def test_a_call_between_hosts_uses_mapped_memory_directly_within_each(pool):
    @pool.on_ranks("mixed", 5)
    def moved(comm):
        new = functools.partial(mapped, comm)
        return {name: bytes_moved_directly(comm, name, new, new) for name in CALLS}

    assert [name for name, count in moved[0].items() if not count] == []


def within(whole, shape, dtype):
    return whole[: math.prod(shape)].view(dtype).reshape(shape)


def every_call(comm):
    """Make each call on arrays from `empty`, and on ordinary ones that are due for promotion."""
    rows = 40_001 * comm.size
    arrays = [new(rows * n, "int32") for new in (comm.empty, np.empty) for n in (1, comm.size)]
    for x in arrays[2:]:
        use(comm, x)
    for name in CALLS:
        case = Case.of(comm, name, rows, root=1)
        for pair in (arrays[:2], arrays[2:]):
            case.check(comm, *case.buffers(*(functools.partial(within, x) for x in pair)))
    return arrays


@pytest.mark.parametrize("off", [[0, 1, 2], [1]], ids=["all ranks", "one rank"])
def test_zero_copy_may_be_off(new_job, off):
    def run(rank):
        with commlib.init(zero_copy="off" if rank in off else "auto") as comm:
            arrays = every_call(comm)
            own = sum(map(mappable_bytes, arrays))
            of_peers = sum(map(len, mappings())) > own + 4096 * len(arrays)
            comm.barrier()
            return promoted_bytes() > 0, direct_bytes() > 0, of_peers

    found = new_job(3).run(run, connect=False)
    assert [found[rank] for rank in off] == [(False, False, False)] * len(off)


def test_the_variable_turns_zero_copy_off(new_job):
    def run(_):
        os.environ["COMMLIB_ZERO_COPY"] = "off"
        with commlib.init() as comm:
            arrays = every_call(comm)
            return len(arrays) > 0, promoted_bytes(), direct_bytes()

    assert new_job(2).run(run, connect=False) == [(True, 0, 0)] * 2


def limit(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))
    return True


def limit_file_size(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # which ends the process, as in a C program
    return limit(resource.RLIMIT_FSIZE, size)


def use_up_descriptors():
    limit(resource.RLIMIT_NOFILE, 64)
    with suppress(OSError):
        while True:
            os.dup(2)
    return True


REFUSALS = {
    "no file may grow": lambda: limit_file_size(0),
    "files are small": lambda: limit_file_size(3 << 20),
    "no descriptor is left": use_up_descriptors,
    **{
        f"{name} is forbidden": functools.partial(seccomp_filter.forbid, [name])
        for name in (
            *("memfd_create", "ftruncate", "fallocate", "pwrite64"),
            *("mremap", "madvise", "openat"),
        )
    },
}


@pytest.mark.parametrize("refused", [[0, 1], [1]], ids=["all ranks", "one rank"])
@pytest.mark.parametrize("refusal", REFUSALS)
def test_calls_work_whatever_the_kernel_refuses(new_job, refusal, refused):
    def run(comm):
        Case.of(comm, "send", 10).check(comm, *np.empty((2, 10), "int32"))  # opens its connections
        if not all(comm.allgather_object(comm.rank not in refused or REFUSALS[refusal]())):
            return False
        for _ in range(2):  # the second time after the first arrays are freed
            every_call(comm)
        return True

    if not all(new_job(2).run(run)):
        pytest.skip(seccomp_filter.UNAVAILABLE)


@pytest.mark.parametrize("refused", [[0, 1], [1]], ids=["all ranks", "one rank"])
def test_calls_work_with_no_address_space_to_map_a_peer(new_job, refused):
    @new_job(2).run
    def _(comm):
        count = 4 << 20
        arrays = [comm.empty(count, "int32"), np.empty(count, "int32")]
        comm.allreduce(np.zeros(count, "int32"))  # so that all staging memory exists
        if comm.rank in refused:
            with open("/proc/self/statm") as sizes:
                used = int(sizes.read().split()[0]) * resource.getpagesize()
            limit(resource.RLIMIT_AS, used + (4 << 20))
        for x, times in zip(arrays, (2, CALLS_TO_PROMOTE + 2), strict=True):
            for step in range(times):
                x[:] = step + comm.rank
                comm.allreduce(x, out=x)
                assert x.min() == x.max() == 2 * step + 1
        arrays.clear()


@pytest.mark.thorough
def test_a_rank_with_nothing_to_send_does_not_time_out_while_its_host_works(new_job):
    def gather(rank):
        with commlib.init(host_id="aab"[rank], transport="auto") as comm:
            pids, rows = comm.allgather_object(os.getpid()), 80 << 20
            x, out = np.ones(0 if rank == 1 else rows, "uint8"), comm.empty(2 * rows, "uint8")
            comm.barrier()
            comm._set_timeout(2.5)
            request = comm.iallgather(x, out=out)
            # Rank 2 runs only for moments, so the call takes several times its timeout.
            while rank == 0 and not request.done():
                os.kill(pids[2], signal.SIGSTOP)
                time.sleep(0.15)
                os.kill(pids[2], signal.SIGCONT)
                time.sleep(0.002)
            assert request.wait().all()
            comm._set_timeout(60)
            comm.barrier()

    new_job(3).run(gather, connect=False)
