"""Calls that ranks disagree on, and bad arguments. Neither may break the communicator."""

import time

import numpy as np
import pytest
from harness import assert_same, assert_works, call, reduced, sample, samples, wait_until

from commlib import MismatchError

pytestmark = pytest.mark.borrowable

# What most ranks call, what one calls instead, and what the message must show of each.
DISAGREEMENTS = {
    "length": (lambda c, x: c.allreduce(x, out=x), lambda c, x: c.allreduce(x[1:]), "allreduce"),
    "small and large": (lambda c, x: c.allreduce(x), lambda c, x: c.allreduce(x[0]), "float32[2]"),
    "empty": (lambda c, x: c.allreduce(x), lambda c, x: c.allreduce(x[:0]), "[0, 2]"),
    "shape alone": (lambda c, x: c.allreduce(x), lambda c, x: c.allreduce(x.T), "float32[2, "),
    "dtype": (lambda c, x: c.allreduce(x, out=x), lambda c, x: c.allreduce(x.view("i4")), "int32"),
    "reduction": (lambda c, x: c.allreduce(x, out=x), lambda c, x: c.allreduce(x, "max"), "max"),
    "broadcast root": (lambda c, x: c.broadcast(x), lambda c, x: c.broadcast(x, root=1), "root"),
    "broadcast shape": (lambda c, x: c.broadcast(x), lambda c, x: c.broadcast(x[1:]), "broadcast"),
    "reduce root": (lambda c, x: c.reduce(x), lambda c, x: c.reduce(x, root=1), "root"),
    "gather root": (lambda c, x: c.gather(x), lambda c, x: c.gather(x, root=1), "root"),
    "scatter root": (
        lambda c, x: c.scatter(x if c.rank == 0 else None),
        lambda c, x: c.scatter(x if c.rank == 1 else None, root=1),
        "root",
    ),
    "allgather rows": (lambda c, x: c.allgather(x), lambda c, x: c.allgather(x[:, :1]), ", 1]"),
    "alltoall dtype": (lambda c, x: c.alltoall(x), lambda c, x: c.alltoall(x.view("u4")), "uint32"),
    "reduce_scatter length": (
        lambda c, x: c.reduce_scatter(x),
        lambda c, x: c.reduce_scatter(x[1:]),
        "reduce_scatter",
    ),
    "collective": (lambda c, x: c.allreduce(x, out=x), lambda c, x: c.broadcast(x), "broadcast"),
    "barrier": (lambda c, x: c.allreduce(x, out=x), lambda c, x: c.barrier(), "barrier"),
    "split": (lambda c, x: c.allgather(x), lambda c, x: c.split(0), "split"),
    "object": (lambda c, x: c.allreduce(x), lambda c, x: c.allgather_object(1), "allreduce"),
    "non-blocking": (
        lambda c, x: c.iallreduce(x, out=x).wait(),
        lambda c, x: c.iallgather(x).wait(),
        "allgather",
    ),
}


@pytest.mark.parametrize("disagreement", DISAGREEMENTS)
@pytest.mark.parametrize("size", [2, 5])
def test_a_mismatch_is_raised_everywhere_and_breaks_nothing(on_ranks, size, disagreement):
    usual, unusual, shown = DISAGREEMENTS[disagreement]

    @on_ranks(size)
    def _(comm):
        for rows in (3, 200, 100_000):
            for odd in (0, size - 1):
                values = sample((rows, 2), "float32", comm.rank)
                x = values.copy()
                with pytest.raises(MismatchError) as caught:
                    (unusual if comm.rank == odd else usual)(comm, x)
                assert shown in str(caught.value)
                assert f"rank {odd} " in str(caught.value)
                assert_same(x, values)
                assert_works(comm)


def test_a_mismatch_shows_who_passed_what(on_ranks):
    @on_ranks(4)
    def messages(comm):
        with pytest.raises(MismatchError) as caught:
            comm.allreduce(np.zeros((1000 if comm.rank == 3 else 1024, 8), np.float32))
        return str(caught.value)

    assert len(set(messages)) == 1
    assert messages[0].startswith("the ranks disagree on collective #")
    assert messages[0].splitlines()[1:3] == [
        "  ranks 0-2  allreduce(sum) float32[1024, 8]",
        "  rank 3     allreduce(sum) float32[1000, 8]",
    ]


def test_shapes_that_differ_only_in_a_late_dimension(on_ranks):
    @on_ranks(2)
    def _(comm):
        with pytest.raises(MismatchError):
            comm.allreduce(np.zeros((1,) * 28 + ((2, 3) if comm.rank else (3, 2))))
        assert_works(comm)


def read_only(x):
    return np.broadcast_to(x, x.shape)


def aliased(x):
    return np.lib.stride_tricks.as_strided(x.copy(), strides=(0,))


# A call, its wrong arguments for a good float32[6], the error, and the name in its message.
BAD_ARGUMENTS = {
    "list": ("allreduce", lambda x: ([list(x)], {}), TypeError, "x"),
    "None": ("allreduce", lambda x: ([None], {}), TypeError, "x"),
    "objects": ("allreduce", lambda x: ([x.astype(object)], {}), TypeError, "x"),
    "strings": ("allreduce", lambda x: ([x.astype(str)], {}), TypeError, "x"),
    "dates": ("allreduce", lambda x: ([np.zeros(6, "M8[s]")], {}), TypeError, "x"),
    "records": ("allreduce", lambda x: ([np.zeros(6, "i2,i2")], {}), TypeError, "x"),
    "long double": ("allreduce", lambda x: ([x.astype(np.longdouble)], {}), TypeError, "x"),
    "masked": ("allreduce", lambda x: ([np.ma.masked_less(x, 0)], {}), TypeError, "x"),
    "unknown op": ("allreduce", lambda x: ([x, "avg"], {}), ValueError, "op"),
    "op of a wrong type": ("allreduce", lambda x: ([x, 3], {}), (TypeError, ValueError), "op"),
    "mean of integers": ("allreduce", lambda x: ([x.astype("i4"), "mean"], {}), TypeError, "mean"),
    "mean of bool": ("reduce", lambda x: ([x > 0, "mean"], {}), TypeError, "mean"),
    "min of complex": ("allreduce", lambda x: ([x + 0j, "min"], {}), TypeError, "min"),
    "max of complex": ("reduce_scatter", lambda x: ([x + 0j, "max"], {}), TypeError, "max"),
    "read-only out": ("allreduce", lambda x: ([x], {"out": read_only(x)}), ValueError, "out"),
    "aliased out": ("allreduce", lambda x: ([x], {"out": aliased(x)}), ValueError, "out"),
    "out of a wrong dtype": ("allreduce", lambda x: ([x], {"out": x > 0}), TypeError, "out"),
    "short out": ("allreduce", lambda x: ([x], {"out": x[1:]}), ValueError, "out"),
    "out of a wrong shape": ("allreduce", lambda x: ([x], {"out": x[None]}), ValueError, "out"),
    "list as out": ("allreduce", lambda x: ([x], {"out": list(x)}), TypeError, "out"),
    "scalar as out": ("allreduce", lambda x: ([x[0]], {"out": x[0]}), TypeError, "out"),
    "out too long a share": ("reduce_scatter", lambda x: ([x], {"out": x}), ValueError, "out"),
    "read-only broadcast": ("broadcast", lambda x: ([read_only(x)], {}), ValueError, "x"),
    "root too large": ("broadcast", lambda x: ([x], {"root": 3}), ValueError, "root"),
    "negative root": ("reduce", lambda x: ([x], {"root": -1}), ValueError, "root"),
    "root that wraps": ("gather", lambda x: ([x], {"root": 2**32}), ValueError, "root"),
    "huge root": ("gather", lambda x: ([x], {"root": 2**70}), ValueError, "root"),
    "root of a wrong type": ("gather", lambda x: ([x], {"root": 0.5}), TypeError, "root"),
    "0-d scatter": ("scatter", lambda x: ([x[0, ...]], {"root": 1}), ValueError, "x"),
    "None at the root": ("scatter", lambda x: ([None], {"root": 1}), (TypeError, ValueError), "x"),
    "0-d reduce_scatter": ("reduce_scatter", lambda x: ([x[0, ...]], {}), ValueError, "x"),
    "0-d alltoall": ("alltoall", lambda x: ([x[0, ...]], {}), ValueError, "x"),
    "too few splits": ("alltoall", lambda x: ([x], {"splits": [3, 3]}), ValueError, "splits"),
    "short splits": ("alltoall", lambda x: ([x], {"splits": [1, 1, 1]}), ValueError, "splits"),
    "negative splits": ("alltoall", lambda x: ([x], {"splits": [7, -1, 0]}), ValueError, "splits"),
    "splits that wrap": (
        "alltoall",
        lambda x: ([x], {"splits": [2**63 - 1, 2**63 - 1, 8]}),
        ValueError,
        "splits",
    ),
    "fractional splits": ("alltoall", lambda x: ([x], {"splits": [2.5] * 3}), TypeError, "splits"),
    "unknown keyword": ("allreduce", lambda x: ([x], {"average": True}), TypeError, "average"),
    "missing argument": ("allreduce", lambda x: ([], {}), TypeError, "x"),
    "repeated argument": ("allreduce", lambda x: ([x, "sum"], {"op": "sum"}), TypeError, "op"),
    "extra argument": ("allgather", lambda x: ([x, x], {}), TypeError, "allgather"),
}


@pytest.mark.parametrize("mistake", BAD_ARGUMENTS)
def test_a_bad_argument_on_one_rank(on_ranks, mistake):
    name, arguments, error, named = BAD_ARGUMENTS[mistake]

    @on_ranks(3)
    def _(comm):
        x = sample(6, "float32")
        args, kwargs = arguments(x)
        for blocking in (True, False):
            if comm.rank == 1:
                with pytest.raises(error, match=rf"\bi?{named}\b"):
                    getattr(comm, name if blocking else f"i{name}")(*args, **kwargs)
            else:
                with pytest.raises(MismatchError, match="rank 1"):
                    call(comm, name, blocking, x)
            assert_same(x, sample(6, "float32"))
            assert_works(comm)


@pytest.mark.parametrize("size", [1, 3])
def test_a_bad_argument_on_every_rank(on_ranks, size):
    @on_ranks(size)
    def _(comm):
        for _ in range(20):
            with pytest.raises(ValueError, match="root"):
                comm.broadcast(np.zeros(3), root=size)
            with pytest.raises(TypeError):
                comm.iallreduce("text")
        assert_works(comm)


@pytest.mark.parametrize("name", ["allgather", "gather", "scatter", "alltoall"])
@pytest.mark.parametrize("rows", [3, 90_000])
def test_an_out_whose_length_only_the_peers_show_to_be_wrong(on_ranks, name, rows):
    @on_ranks(3)
    def _(comm):
        x = None if name == "scatter" and comm.rank else np.ones(rows)
        if comm.rank == 0:
            out = np.zeros(rows + 1)
            with pytest.raises(ValueError, match="out"):
                getattr(comm, name)(x, out=out)
            assert not out.any()
        else:
            with pytest.raises(MismatchError):
                getattr(comm, name)(x)
        assert_works(comm)


def test_a_blocking_call_waits_for_the_others_before_it_raises(on_ranks):
    @on_ranks(2)
    def times(comm):
        if comm.rank == 0:
            with pytest.raises(TypeError):
                comm.allreduce(None)
            return time.monotonic()
        time.sleep(0.1)
        entered = time.monotonic()
        with pytest.raises(MismatchError):
            comm.allreduce(1.0)
        return entered

    assert times[0] >= times[1]


def test_a_non_blocking_call_raises_at_once(on_ranks, tmp_path):
    @on_ranks(2)
    def _(comm):
        if comm.rank == 0:
            with pytest.raises(TypeError):
                comm.iallreduce(None)
            (tmp_path / "raised").touch()
        else:
            wait_until((tmp_path / "raised").exists)
            with pytest.raises(MismatchError):
                comm.allreduce(1.0)
        assert_works(comm)


def test_a_mismatch_among_requests_fails_only_its_own(on_ranks):
    @on_ranks(3)
    def _(comm):
        inputs = samples(3, 50_000, "int64")
        x = inputs[comm.rank]
        before, wrong, after = (comm.iallreduce(part) for part in (x, x[comm.rank :], x))
        assert_same(after.wait(), reduced(inputs))
        for _ in range(2):
            with pytest.raises(MismatchError):
                wrong.wait()
        assert wrong.done()
        assert_same(before.wait(), reduced(inputs))


class Unpicklable:
    def __reduce__(self):
        raise ZeroDivisionError


@pytest.mark.parametrize("name", ["broadcast_object", "allgather_object"])
def test_an_object_that_cannot_be_pickled(on_ranks, name):
    @on_ranks(3)
    def _(comm):
        with pytest.raises(MismatchError if comm.rank else ZeroDivisionError):
            getattr(comm, name)(None if comm.rank else Unpicklable())
        assert_works(comm)


@pytest.mark.borrowable
@pytest.mark.parametrize("count", [1, 50_000])
@pytest.mark.parametrize("name", ["allgather", "gather", "alltoall"])
def test_out_splits_are_compared_with_what_is_sent(on_ranks, name, count):
    @on_ranks(3)
    def _(comm):
        method, sent = getattr(comm, name), [count, 2 * count, 3 * count]
        x = np.full(sent[comm.rank] * (3 if name == "alltoall" else 1), comm.rank)
        out = np.full(6 * count, -1)
        swapped = sent[::-1] if comm.rank == 0 else sent
        cause = f"rank 0 .* expects {3 * count} from rank 0 but is sent {count}"
        with pytest.raises(MismatchError, match=cause):
            method(x, out=out, out_splits=swapped)
        assert (out == -1).all()
        with pytest.raises(ValueError if comm.rank == 0 else MismatchError, match="add up"):
            method(x, out=out, out_splits=[1, 1, 1] if comm.rank == 0 else None)
        for result in (method(x, out=out, out_splits=sent), method(x, out_splits=sent)):
            if name != "gather" or comm.rank == 0:
                assert_same(result, np.repeat(np.arange(3), sent))
