"""What each way to treat the buffers does to them, with a library that records its calls."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

from commlib.bench.worker.collectives.libraries import LIBRARIES
from commlib.bench.worker.collectives.libraries.base import Library
from commlib.bench.worker.collectives.rank import Rank
from commlib.bench.worker.protocol import COLLECTIVES, ProgramSpec


@pytest.fixture
def seen(monkeypatch):
    """A job of one rank, whose allgather takes 3 seconds, and whose reads take 10."""
    seen = SimpleNamespace(now=0, calls=[], reads=[], is_faulty=False, spoils_input=False)

    class Watched(np.ndarray):
        def argmax(self):
            seen.now += 10
            seen.reads.append(address(self))

    def allgather(x, y):
        seen.now += 3
        # It keeps the arrays, so that a new one cannot get the address of an old one.
        seen.calls.append(SimpleNamespace(x=x, y=y, values=x.copy()))
        y[:] = x + seen.is_faulty
        if seen.spoils_input:
            x[:] = -1

    class Recording(Library):
        rank, size, local_rank = 0, 1, 0
        load = staticmethod(lambda spec: "recording")

        def __init__(self, spec):
            self.calls = {"allgather": "allgather(x, y)", "allreduce": "pass", "barrier": "pass"}
            self.names = {"allgather": allgather}

        def empty(self, count, dtype):
            return np.zeros(count, dtype).view(Watched)

        def close(self):
            pass

    monkeypatch.setitem(LIBRARIES, "recording", Recording)
    monkeypatch.setattr(time, "perf_counter", lambda: seen.now)
    seen.rank = Rank(ProgramSpec(COLLECTIVES, "recording"))
    assert seen.rank.prepare("allgather", 64, "float32", False) == 0
    return seen


def address(array):
    return array.ctypes.data


def measure(seen, buffers):
    seen.rank.select(buffers)
    return seen.rank.measure(1, warmup=0, iterations=4)


def test_the_warm_up_and_all_rounds_use_the_same_arrays(seen):
    assert seen.rank.warm_up(40, 1000) == 40
    assert len(seen.calls) == 1 + 40
    for buffers in ("reused", "rewritten"):
        measure(seen, buffers)
        assert seen.rank.verify() == 0
    assert len({(address(call.x), address(call.y)) for call in seen.calls}) == 1


def test_the_warm_up_of_a_slow_library_ends_in_time(seen):
    assert seen.rank.warm_up(40, 10) == 4


def test_reused_buffers_are_neither_written_nor_read(seen):
    seen.spoils_input = True
    assert measure(seen, "reused")["seconds"] == 3
    assert (seen.calls[-1].values == -1).all()
    assert not seen.reads


@pytest.mark.parametrize(("buffers", "arrays"), [("rewritten", 1), ("fresh", 4)])
def test_each_input_is_written_and_each_result_read(seen, buffers, arrays):
    seen.spoils_input = True
    assert measure(seen, buffers) == {"seconds": 13, "baseline": 10}
    calls = seen.calls[1:]
    assert [set(call.values.tolist()) for call in calls] == [{1}] * 4
    assert seen.reads[4:] == [address(call.y) for call in calls]
    assert len({address(call.x) for call in calls}) == len(set(seen.reads[4:])) == arrays


@pytest.mark.parametrize("buffers", ["rewritten", "fresh"])
def test_a_wrong_result_of_a_timed_call_is_found(seen, buffers):
    seen.is_faulty = True
    measure(seen, buffers)
    seen.is_faulty = False
    assert seen.rank.verify() == 16
