"""Structured, datetime and string arrays, which calls move but do not reduce."""

import numpy as np
import pytest
from harness import assert_works

from commlib import MismatchError
from commlib.communicator.dtypes import from_name

PARTICLE = np.dtype([("id", "i4"), ("position", "f8", 3), ("kind", "S1")])
DTYPES = {
    "packed": PARTICLE,
    "aligned": np.dtype([("flag", "u1"), ("é", ">f8"), ("when", "M8[s]")], align=True),
    "nested": np.dtype([("first", PARTICLE), (("a title", 'a "name"'), "U2")]),
    "a long description": np.dtype([(f"field_number_{n}", "u1") for n in range(200)]),
    "datetime": np.dtype("M8[ns]"),
    "swapped timedelta": np.dtype(">m8[D]"),
    "text": np.dtype("U5"),
    "one byte": np.dtype("S1"),
    "void": np.dtype("V3"),
}


def values(shape, dtype, seed):
    count = int(np.prod(shape))
    data = np.random.default_rng(seed).integers(1, 100, count * dtype.itemsize, np.uint8)
    return data.view(dtype).reshape(shape)


def assert_equal(actual, expected):
    """Compare bytes, since random ones are not all valid values. Padding need not be kept."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    for name in expected.dtype.names or ():
        assert_equal(actual[name], expected[name])
    assert expected.dtype.names or actual.tobytes() == expected.tobytes()


@pytest.mark.borrowable
@pytest.mark.parametrize("kind", DTYPES)
@pytest.mark.parametrize("size", [0, 100, 700_000])
def test_every_call_that_moves_data(on_ranks, kind, size):
    dtype = DTYPES[kind]
    rows = -(-size // (6 * dtype.itemsize)) * 3

    @on_ranks(3)
    def _(comm):
        inputs = [values((rows, 2), dtype, rank) for rank in range(3)]
        joined = np.concatenate(inputs, dtype=dtype)
        shares = [np.split(each, 3)[comm.rank] for each in inputs]
        strided = np.zeros((rows, 5), dtype)[::-1, 1::2]
        strided[...] = inputs[comm.rank]
        for x in (inputs[comm.rank].copy(), strided):
            assert_equal(comm.allgather(x), joined)
            gathered = comm.gather(x, root=comm.size - 1)
            assert gathered is None or not assert_equal(gathered, joined)
            assert_equal(comm.scatter(x if comm.rank == 1 else None, root=1), shares[1])
            assert_equal(comm.alltoall(x), np.concatenate(shares, dtype=dtype))
            sending = comm.isend(x, (comm.rank + 1) % 3)
            assert comm.probe((comm.rank - 1) % 3)[2:] == (dtype, (rows, 2))
            assert_equal(comm.recv(None, (comm.rank - 1) % 3), inputs[comm.rank - 1])
            sending.wait()
            assert_equal(comm.broadcast(x, root=2), inputs[2])


def test_a_rank_learns_a_dtype_that_it_has_never_seen(new_job):
    @new_job(2).run
    def results(comm):
        if comm.rank:
            return comm.scatter(None).tolist(), comm.recv(None, 0).dtype.names
        comm.send(np.zeros(1, [("only_here", "i2")]), 1)
        return comm.scatter(np.array(["one", "three"])).tolist(), None

    assert results == [(["one"], None), (["three"], ("only_here",))]


def test_scalars_and_shared_arrays(on_ranks):
    @on_ranks(2)
    def _(comm):
        day = np.datetime64("2020-01-01") + comm.rank
        assert repr(comm.broadcast(day, root=1)) == repr(np.datetime64("2020-01-02"))
        assert comm.allgather(day).astype(str).tolist() == ["2020-01-01", "2020-01-02"]
        shared = comm.empty(50_000, PARTICLE)
        shared[...] = values(50_000, PARTICLE, comm.rank)
        assert_equal(comm.broadcast(shared), values(50_000, PARTICLE, 0))


@pytest.mark.parametrize(
    "pair",
    [("M8[s]", "M8[ms]"), ("M8[s]", "i8"), ("U1", "S4"), ("U2", "U3"), ("i4,f4", "f4,i4")],
)
def test_dtypes_that_differ_are_a_mismatch(on_ranks, pair):
    @on_ranks(2)
    def _(comm):
        x = np.zeros(4, pair[comm.rank])
        for collective in (comm.broadcast, comm.allgather, comm.alltoall):
            with pytest.raises(MismatchError, match="disagree"):
                collective(x)
        with pytest.raises(MismatchError, match="sent 4 elements"):
            comm.sendrecv(x, 1 - comm.rank, x, 1 - comm.rank)
        with pytest.raises(TypeError if comm.rank else MismatchError, match="out is"):
            comm.scatter(x, out=x[:2].copy())
        assert_works(comm)


def test_what_cannot_be_done_is_an_error(on_ranks):
    @on_ranks(2)
    def _(comm):
        with pytest.raises(TypeError, match=r"datetime64\[s\], which can be moved but not reduced"):
            comm.allreduce(np.zeros(2, "M8[s]"), "max")
        for dtype in (object, [("name", object)]):
            with pytest.raises(TypeError, match="Python objects"):
                comm.allgather(np.zeros(2, dtype))
        particles = values(3, PARTICLE, comm.rank)
        with pytest.raises(TypeError, match="order of their offsets"):
            comm.allgather(particles[["kind", "id"]])
        for whole in (particles, particles.copy()):
            with pytest.raises(ValueError, match="only some fields"):
                comm.irecv(whole[["id", "kind"]], 0)
        assert_equal(comm.broadcast(particles["id"]), values(3, PARTICLE, 0)["id"])
        assert_equal(particles["position"], values(3, PARTICLE, comm.rank)["position"])


@pytest.mark.parametrize("name", ["O", "[('a', '|O')]", "[", "no dtype", "int32"])
def test_a_name_from_another_rank_never_gives_pointers_or_another_size(name):
    with pytest.raises(TypeError, match="NumPy cannot hold"):
        from_name(name, 8)
