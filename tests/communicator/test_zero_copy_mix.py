"""Seeded programs that mix allocation, views, frees, forks and threads with every call.

Each array has a twin that commlib never sees, and on which NumPy does the same. After every step
the two must be equal in every byte, so a write outside a call's `out` is seen too.
"""

import importlib.util
import os
import pickle
import random
import threading
import time
import warnings
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np
import pytest
from harness import BFLOAT16, assert_same, ops_for, sample
from mapped_memory import (
    CALLS,
    CALLS_TO_PROMOTE,
    SMALLEST,
    Case,
    addresses,
    direct_bytes,
    mappable_bytes,
    overlap,
    promoted_bytes,
)

import commlib

DTYPES = ["uint8", "int32", "float32", "float64", "complex128", "bfloat16"]
# Either side of the smallest tensor that is mapped, and more than one piece of a call.
BYTES = [3000, SMALLEST // 2, SMALLEST, SMALLEST + 5000, 200_001, 300_000, 450_000, 700_001]
LARGE = 2_500_000
MOST_ARRAYS = 6


class Array:
    def __init__(self, memory):
        self.memory, self.twin = memory, memory.copy()

    def check(self):
        assert_same(self.memory, self.twin)


class Slice:
    """The same bytes of an array and of its twin, as a tensor like `like`."""

    def __init__(self, array, start, like):
        self.array, self.start, self.stop = array, start, start + like.nbytes
        self.tensor, self.twin = (
            whole[self.start : self.stop].view(like.dtype).reshape(like.shape)
            for whole in (array.memory, array.twin)
        )


class Program:
    """`common` makes the choices on which the ranks must agree, and `own` all others."""

    def __init__(self, comm, seed, has_torch):
        self.comm, self.has_torch = comm, has_torch
        self.common, self.own = random.Random(seed), random.Random(f"{seed} {comm.rank}")
        self.arrays = []
        self.most_promoted = 0

    def run(self, steps):
        comm = self.comm
        with comm.split(0, key=-comm.rank) as reverse, ExitStack() as stack:
            groups = [comm, comm, reverse]
            if comm.size > 2:
                groups.append(stack.enter_context(comm.split(comm.rank in (0, 2))))
            names = self.common.sample(CALLS, len(CALLS))
            for step in range(steps):
                name, rng = names[step % len(names)], random.Random(self.common.random())
                try:
                    self.communicate(self.common.choice(groups), name, rng)
                    for _ in range(self.own.randrange(3)):
                        self.act_alone()
                    for array in self.arrays:
                        array.check()
                except BaseException as error:
                    error.add_note(f"in step {step}, {name}")
                    raise
                self.most_promoted = max(self.most_promoted, promoted_bytes())

    # ---- Calls ----

    def communicate(self, comm, name, rng):
        """Make one call, perhaps often enough to promote its arrays, with changing values."""
        if comm.size == 1:
            return
        own, dtype, row = self.own, np.dtype(rng.choice(DTYPES)), rng.choice([(), (), (3,)])
        repeats = rng.choice([2, CALLS_TO_PROMOTE + 3])
        size = LARGE if repeats == 2 and rng.random() < 0.15 else rng.choice(BYTES)
        form = {
            "rows": size // dtype.itemsize // (3 if row else 1),
            "root": rng.randrange(comm.size),
            "op": rng.choice([op for op in ops_for(dtype) if op != "mean"]),
            "uneven": rng.choice([None, rng.randrange(1000)]),
        }
        cases = [Case.of(comm, name, dtype=dtype, row=row, seed=seed, **form) for seed in (0, 1)]
        x, out = self.place(cases[0])
        tensors = [part and self.as_argument(part.tensor) for part in (x, out)]
        with self.writing_beside(x, out) if own.random() < 0.25 else nullcontext():
            for repeat in range(repeats):
                case = cases[repeat % 2]
                if x:
                    x.tensor[...] = x.twin[...] = case.x
                result = case.call(comm, *tensors, blocking=own.random() < 0.7)
                if out:
                    assert_same(out.tensor, case.expected)
                    out.twin[...] = out.tensor  # The sign of a zero may differ from NumPy's.
                elif case.expected is not None and isinstance(result, np.ndarray):
                    assert_same(result, case.expected)
        if out is None and isinstance(result, np.ndarray):
            self.keep(result.reshape(-1).view(np.uint8))

    def place(self, case):
        """Choose where the input and `out` lie. Only in a message may they not overlap."""
        own, out = self.own, None
        may_allocate = case.name not in ("broadcast", "send") and not self.has_torch
        if case.expected is not None and not (may_allocate and own.random() < 0.15):
            out = self.slice_for(case.expected)
        if case.x is None:
            return None, out
        if out and case.own_row is not None and own.random() < 0.4:
            return Slice(out.array, out.start + case.expected[: case.own_row].nbytes, case.x), out
        may_overlap = case.name != "send" and own.random() < 0.3
        return self.slice_for(case.x, avoiding=None if may_overlap or not out else out.array), out

    def slice_for(self, like, avoiding=None):
        own = self.own
        fitting = [a for a in self.arrays if a.memory.size >= like.nbytes and a is not avoiding]
        array = (
            own.choice(fitting) if fitting and own.random() < 0.7 else self.allocate(like.nbytes)
        )
        room = array.memory.size - like.nbytes
        start = own.choice([0, room, own.randint(0, room)])
        alignment = 1 if own.random() < 0.1 and not self.has_torch else like.itemsize
        return Slice(array, start - start % alignment, like)

    def as_argument(self, array):
        if not self.has_torch or self.own.random() < 0.5:
            return array
        import torch

        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    @contextmanager
    def writing_beside(self, *slices):
        """Have a thread count in the bytes on both sides of each slice. None may be lost."""
        used, parts = [addresses(part.tensor) for part in slices if part], []
        for part in filter(None, slices):
            for side in (slice(max(0, part.start - 6000), part.start), slice(part.stop, None)):
                memory, twin = part.array.memory[side][:6000], part.array.twin[side][:6000]
                if not any(overlap(addresses(memory), span) for span in used):
                    parts.append((memory, twin))
        is_over = threading.Event()

        def count():
            while not is_over.is_set():
                for pair in parts:
                    for values in pair:
                        values += 1
                time.sleep(0.0001)

        thread = threading.Thread(target=count)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    # ---- What a rank does by itself ----

    def allocate(self, least):
        size = least + self.own.choice([0, 16, 5000, 100_000])
        kind = self.own.choice(["numpy", "numpy", "numpy", "empty", "empty", "foreign"])
        if kind == "numpy":
            memory = np.empty(size, np.uint8)
        elif kind == "foreign":
            memory = np.frombuffer(bytearray(size), np.uint8)
        else:
            memory = self.empty(size)
            assert not memory.any()
        memory[:] = sample(size, "uint8", size)
        return self.keep(memory)

    def empty(self, size):
        if not self.has_torch:
            return self.comm.empty(size, np.uint8)
        import torch

        return self.comm.empty(size, torch.uint8).numpy()

    def keep(self, memory):
        self.arrays.append(array := Array(memory))
        return array

    def act_alone(self):
        while len(self.arrays) > MOST_ARRAYS:
            self.free(self.own.choice(self.arrays))
        if self.arrays:
            action = self.own.choice([self.free, self.view, self.resize, self.unpickle, self.fork])
            # The newest is the likeliest to have been promoted.
            action(self.own.choice([self.arrays[-1], self.own.choice(self.arrays)]))

    def free(self, array):
        array.check()
        self.arrays.remove(array)

    def view(self, array):
        """Leave only a view to keep the memory alive."""
        start = 16 * self.own.randrange(1 + array.memory.size // 64)
        array.memory, array.twin = array.memory[start:], array.twin[start:].copy()

    def resize(self, array):
        if array.memory.flags.owndata:
            size = int(array.memory.size * self.own.choice([0.3, 0.99, 1.01, 4]))
            for values in (array.memory, array.twin):
                values.resize(size, refcheck=False)

    def unpickle(self, array):
        copy = pickle.loads(pickle.dumps(array.memory, self.own.choice([4, 5])))
        assert_same(copy, array.twin)
        assert not mappable_bytes(copy)
        self.keep(copy)

    def fork(self, _):
        """Parent and child both overwrite every array, and neither may see the other's values."""
        has_written, tell = os.pipe()
        with warnings.catch_warnings(action="ignore"):  # of the parent's threads
            child = os.fork()
        if child == 0:
            try:
                os.read(has_written, 1)
                for array in self.arrays:
                    array.check()
                    array.memory[:] = 0xAA
                self.arrays.clear()
                os._exit(0)
            finally:
                os._exit(1)
        for array in self.arrays:
            array.memory += 1
            array.twin += 1
        os.write(tell, b".")
        assert os.waitpid(child, 0)[1] == 0
        os.close(has_written)
        os.close(tell)


def run_programs(pool, hosts, seeds, has_torch=False):
    """`hosts` has a letter for each rank."""

    def run(rank):
        if has_torch:
            import torch  # noqa: F401  It keeps the frames that first import it, and their arrays.
        before, most_promoted = direct_bytes(), 0
        with commlib.init(host_id=hosts[rank]) as comm:
            for seed in seeds:
                program = Program(comm, f"{hosts} {seed}", has_torch)
                try:
                    program.run(2 * len(CALLS))
                except BaseException as error:
                    error.add_note(f"of seed {seed}")
                    raise
                most_promoted = max(most_promoted, program.most_promoted)
                del program
                assert promoted_bytes() == 0
        return most_promoted, direct_bytes() - before

    results = pool.on_ranks("mixed", len(hosts))(run, connect=False)
    for host, (promoted, direct) in zip(hosts, results, strict=True):
        if hosts.count(host) > 1:
            assert promoted > 0
            assert direct > 0


@pytest.mark.parametrize(
    ("hosts", "seeds"), [("aa", 5), ("aaa", 3), ("aaaaa", 1), ("aabb", 2), ("abaab", 1)]
)
def test_a_few_programs(pool, hosts, seeds):
    run_programs(pool, hosts, range(seeds))


@pytest.mark.thorough
@pytest.mark.parametrize("hosts", ["aa", "aaa", "aaaa", "aaaaa", "aab", "abab", "abaab", "abcab"])
def test_many_programs(pool, hosts):
    run_programs(pool, hosts, range(100, 140))


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
@pytest.mark.parametrize("seeds", [3, pytest.param(40, marks=pytest.mark.thorough)])
def test_programs_with_tensors_of_pytorch(pool, seeds):
    run_programs(pool, "aa", range(200, 200 + seeds), has_torch=True)
