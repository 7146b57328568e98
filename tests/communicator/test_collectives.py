"""Every call against NumPy. The conda package runs this file as its own test."""

import time

import numpy as np
import pytest
from harness import (
    BFLOAT16,
    DTYPES,
    EXTERNAL_BACKENDS,
    assert_same,
    call,
    host_of,
    ops_for,
    reduced,
    sample,
    samples,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.borrowable

seeded = settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)

LAYOUTS = ["plain", "transposed", "sliced", "reversed", "padded", "misaligned", "swapped"]


def laid_out(values, layout):
    """Return a copy of `values` that lies differently in memory."""
    shape, dtype = values.shape, values.dtype
    if layout == "transposed":
        array = np.zeros(shape, dtype, order="F")
    elif layout == "sliced":
        array = np.zeros((*shape, 3), dtype)[..., 1]
    elif layout == "reversed":
        array = np.zeros(shape, dtype)[(*[slice(None, None, -1)] * len(shape), ...)]
    elif layout == "padded":
        array = np.zeros([n + 2 for n in shape], dtype)[(*[slice(1, -1)] * len(shape), ...)]
    elif layout == "misaligned":
        array = np.zeros(values.nbytes + 1, np.uint8)[1:].view(dtype).reshape(shape)
    elif layout == "swapped" and dtype != BFLOAT16:
        array = np.zeros(shape, dtype.newbyteorder())
    else:
        array = np.zeros(shape, dtype)
    array[...] = values
    return array


def native(array):
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


class Case:
    """The arguments of one call. Ranks differ in layout and form, which must not matter."""

    def __init__(self, draw, min_dims):
        def each(strategy):
            return draw(st.lists(strategy, min_size=self.size, max_size=self.size))

        self.size = draw(st.sampled_from([2, 3, 4, 5, 1]))
        self.root = draw(st.integers(0, self.size - 1))
        self.dtype = draw(st.sampled_from(DTYPES))
        self.op = draw(st.sampled_from(ops_for(self.dtype)))
        lengths = st.sampled_from([3, 1, 2, 5, 8, 0])
        shape = draw(st.lists(lengths, min_size=min_dims, max_size=3))
        if shape:
            shape[draw(st.integers(0, len(shape) - 1))] *= draw(st.sampled_from([1, 7, 129, 2501]))
        self.shape = tuple(shape)
        self.rows = each(st.integers(0, 2 * shape[0] if shape else 0))
        self.layouts = each(st.sampled_from(LAYOUTS))
        self.outs = each(st.sampled_from([None, *LAYOUTS[:-1]]))
        self.blocking = each(st.booleans())
        self.seed = draw(st.integers(0, 2**16))

    def __repr__(self):
        return f"Case({vars(self)})"

    def inputs(self, ragged=False):
        if not (ragged and self.shape):
            return samples(self.size, self.shape, self.dtype, self.seed)
        shapes = [(rows, *self.shape[1:]) for rows in self.rows]
        return [sample(shape, self.dtype, r, self.seed) for r, shape in enumerate(shapes)]

    def check(self, comm, name, values, expected, **arguments):
        """Pass `values` to a call, which must return `expected` and leave its input alone."""
        x = None if values is None else laid_out(values, self.layouts[comm.rank])
        out = None
        if expected is not None and self.outs[comm.rank]:
            out = laid_out(sample(expected.shape, self.dtype), self.outs[comm.rank])
        result = call(comm, name, self.blocking[comm.rank], x, out=out, **arguments)
        if expected is None:
            assert result is None
        else:
            assert_same(result, expected)
            assert result is out if out is not None else not np.shares_memory(result, x)
        if x is not None:
            assert_same(native(x), values)


@st.composite
def cases(draw, min_dims=0):
    return Case(draw, min_dims)


@seeded
@given(case=cases())
def test_allreduce(on_ranks, case):
    @on_ranks(case.size)
    def _(comm):
        inputs = case.inputs()
        case.check(comm, "allreduce", inputs[comm.rank], reduced(inputs, case.op), op=case.op)


@seeded
@given(case=cases())
def test_allreduce_in_place(on_ranks, case):
    @on_ranks(case.size)
    def _(comm):
        inputs = case.inputs()
        x = laid_out(inputs[comm.rank], case.layouts[comm.rank])
        assert call(comm, "allreduce", case.blocking[comm.rank], x, case.op, out=x) is x
        assert_same(native(x), reduced(inputs, case.op))


@seeded
@given(case=cases())
def test_reduce(on_ranks, case):
    @on_ranks(case.size)
    def _(comm):
        inputs = case.inputs()
        expected = reduced(inputs, case.op) if comm.rank == case.root else None
        case.check(comm, "reduce", inputs[comm.rank], expected, op=case.op, root=case.root)


@seeded
@given(case=cases(min_dims=1))
def test_reduce_scatter(on_ranks, case):
    @on_ranks(case.size)
    def _(comm):
        inputs = case.inputs()
        expected = np.array_split(reduced(inputs, case.op), comm.size)[comm.rank]
        case.check(comm, "reduce_scatter", inputs[comm.rank], expected, op=case.op)


@seeded
@given(case=cases())
def test_broadcast(on_ranks, case):
    @on_ranks(case.size)
    def _(comm):
        inputs = case.inputs()
        x = laid_out(inputs[comm.rank], case.layouts[comm.rank])
        assert call(comm, "broadcast", case.blocking[comm.rank], x, root=case.root) is x
        assert_same(native(x), inputs[case.root])


@seeded
@given(case=cases(), ragged=st.booleans())
def test_allgather(on_ranks, case, ragged):
    @on_ranks(case.size)
    def _(comm):
        inputs = case.inputs(ragged)
        expected = np.concatenate([np.atleast_1d(x) for x in inputs])
        case.check(comm, "allgather", inputs[comm.rank], expected)


@seeded
@given(case=cases(), ragged=st.booleans())
def test_gather(on_ranks, case, ragged):
    @on_ranks(case.size)
    def _(comm):
        inputs = case.inputs(ragged)
        joined = np.concatenate([np.atleast_1d(x) for x in inputs])
        expected = joined if comm.rank == case.root else None
        case.check(comm, "gather", inputs[comm.rank], expected, root=case.root)


@seeded
@given(case=cases(min_dims=1))
def test_scatter(on_ranks, case):
    @on_ranks(case.size)
    def _(comm):
        whole = case.inputs()[case.root]
        expected = np.array_split(whole, comm.size)[comm.rank]
        values = whole if comm.rank == case.root else None
        case.check(comm, "scatter", values, expected, root=case.root)


@seeded
@given(case=cases(min_dims=1))
def test_alltoall_splits_evenly(on_ranks, case):
    @on_ranks(case.size)
    def _(comm):
        inputs = case.inputs()
        expected = np.concatenate([np.array_split(x, comm.size)[comm.rank] for x in inputs])
        case.check(comm, "alltoall", inputs[comm.rank], expected)


@seeded
@given(case=cases(min_dims=1))
def test_alltoall_with_splits(on_ranks, case):
    @on_ranks(case.size)
    def _(comm):
        inputs = case.inputs(ragged=True)
        rng = np.random.default_rng(case.seed)
        cuts = [np.sort(rng.integers(0, len(x) + 1, comm.size - 1)) for x in inputs]
        parts = [np.split(x, at) for x, at in zip(inputs, cuts, strict=True)]
        expected = np.concatenate([sent[comm.rank] for sent in parts])
        splits = [len(part) for part in parts[comm.rank]]
        case.check(comm, "alltoall", inputs[comm.rank], expected, splits=splits)


@seeded
@given(case=cases())
def test_send_and_recv_around_a_ring(on_ranks, case):
    @on_ranks(case.size)
    def _(comm):
        inputs = case.inputs()
        src, dst = (comm.rank - case.root) % comm.size, (comm.rank + case.root) % comm.size
        sending = comm.isend(laid_out(inputs[comm.rank], case.layouts[comm.rank]), dst, case.seed)
        out = laid_out(sample(case.shape, case.dtype), case.layouts[comm.rank - 1])
        assert call(comm, "recv", case.blocking[comm.rank], out, src, case.seed) is out
        sending.wait()
        assert_same(native(out), inputs[src])


@seeded
@given(
    case=cases(min_dims=1),
    name=st.sampled_from(
        ["allreduce", "reduce", "reduce_scatter", "allgather", "gather", "scatter", "alltoall"]
    ),
    shift=st.sampled_from([0, 1, -1, 17, -17, 5000, -5000]),
    backwards=st.booleans(),
)
def test_out_may_overlap_the_input(on_ranks, case, name, shift, backwards):
    @on_ranks(case.size)
    def _(comm):
        inputs = case.inputs()
        total, joined = reduced(inputs), np.concatenate(inputs)
        shares = [np.array_split(x, comm.size)[comm.rank] for x in inputs]
        expected = {
            "allreduce": total,
            "reduce": total,
            "reduce_scatter": reduced(shares),
            "allgather": joined,
            "gather": joined,
            "scatter": shares[0],
            "alltoall": np.concatenate(shares),
        }[name]
        memory = np.zeros(max(total.size, expected.size) + abs(shift), case.dtype)
        x = memory[max(shift, 0) :][: total.size].reshape(total.shape)
        out = memory[max(-shift, 0) :][: expected.size].reshape(expected.shape)
        out = out[::-1] if backwards else out
        x[...] = inputs[comm.rank]
        if comm.rank != 0 and name in ("reduce", "gather"):
            assert call(comm, name, case.blocking[comm.rank], x) is None
        else:
            x = None if comm.rank != 0 and name == "scatter" else x
            assert_same(call(comm, name, case.blocking[comm.rank], x, out=out), expected)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_every_dtype_with_every_reduction(on_ranks, size):
    @on_ranks(size)
    def _(comm):
        for dtype in DTYPES:
            for count in (1, 67, 20_011):
                inputs = samples(size, count, dtype)
                for op in ops_for(dtype):
                    assert_same(comm.allreduce(inputs[comm.rank], op), reduced(inputs, op))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
def test_ranks_know_their_places(on_ranks, transport, size):
    @on_ranks(size)
    def places(comm):
        return comm.rank, comm.size, comm.local_rank, comm.local_size

    hosts = [host_of(rank, transport) for rank in range(size)]
    assert places == [
        (rank, size, hosts[:rank].count(host), hosts.count(host)) for rank, host in enumerate(hosts)
    ]


def test_the_chosen_transport_is_used(on_ranks, transport):
    used = on_ranks(5)(lambda comm: (comm.backend, comm.transport))
    own = (
        "shm" if transport in EXTERNAL_BACKENDS else {"mixed": "shm+tcp"}.get(transport, transport)
    )
    assert used == [(EXTERNAL_BACKENDS.get(transport, "auto"), own)] * 5


def test_inputs_may_be_read_only_or_repeat_an_element(on_ranks):
    @on_ranks(3)
    def _(comm):
        inputs = [np.broadcast_to(row, (3000, 7)) for row in samples(3, 7, "float32")]
        assert_same(comm.allreduce(inputs[comm.rank]), reduced(inputs))
        assert_same(comm.allgather(inputs[comm.rank]), np.concatenate(inputs))


def test_a_square_array_can_be_reduced_into_its_transpose(on_ranks):
    @on_ranks(3)
    def _(comm):
        inputs = samples(3, (300, 300), "int32")
        x = inputs[comm.rank].copy()
        comm.allreduce(x, out=x.T)
        assert_same(x.T, reduced(inputs))


def test_many_dimensions(on_ranks):
    @on_ranks(2)
    def _(comm):
        inputs = [x.T for x in samples(2, (2, 1, 1, 1) * 8, "int16")]
        assert_same(comm.allreduce(inputs[comm.rank]), reduced(inputs))


@pytest.mark.parametrize("kind", [bool, int, float, complex, np.bool_, np.int64, np.float32])
def test_scalars_come_back_as_scalars(on_ranks, kind):
    @on_ranks(3)
    def totals(comm):
        x = kind(comm.rank)
        return comm.allreduce(x), comm.iallreduce(x).wait(), comm.broadcast(x, root=2)

    for results in totals:
        assert results == (kind(3), kind(3), kind(2))
        assert {type(result) for result in results} == {kind}


def test_objects(on_ranks):
    def owned_by(rank):
        return {"rank": rank, "data": b"x" * 100_000 * rank, "nothing": None}

    @on_ranks(3)
    def _(comm):
        assert comm.allgather_object(owned_by(comm.rank)) == [owned_by(r) for r in range(3)]
        assert comm.broadcast_object(owned_by(comm.rank)) == owned_by(0)
        assert comm.broadcast_object(owned_by(2) if comm.rank == 2 else None, root=2) == owned_by(2)


@pytest.mark.parametrize("blocking", [True, False])
def test_nobody_passes_a_barrier_before_all_have_come(on_ranks, blocking):
    @on_ranks(5)
    def times(comm):
        spans = []
        for late in range(comm.size):
            time.sleep(0.02 * (comm.rank == late))
            entered = time.monotonic()
            assert call(comm, "barrier", blocking) is None
            spans.append((entered, time.monotonic()))
        return spans

    entered, left = np.array(times).T
    assert (entered.max(axis=1) <= left.min(axis=1)).all()
