import functools
import pickle

import numpy as np
import pytest
from harness import DTYPES, INTEGERS, assert_same, reduced, samples

import commlib

SIZE = 3


def test_allreduce_takes_every_dtype_and_size(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        # The largest is handed back without a copy, and the small ones are fused.
        cases = [samples(SIZE, s, dtype) for dtype in DTYPES for s in [(), (0, 2), (3, 2), 140_000]]
        total = mode(tf, lambda xs: hvd.grouped_allreduce(xs, op=hvd.Sum))
        for result, case in zip(total([tf.constant(c[rank]) for c in cases]), cases, strict=True):
            assert_same(np.asarray(result.numpy()), reduced(case))


def test_reductions_scales_and_compression(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        xs = samples(SIZE, (4, 2), "float32")

        def reduce(x):
            return {
                "mean": hvd.allreduce(x),
                "sum": hvd.allreduce(x, average=False, name="x"),
                "min": hvd.allreduce(x, op=hvd.Min),
                "max": hvd.allreduce(x, op=hvd.Max),
                "prod": hvd.allreduce(x, op=hvd.Product),
                "scaled": hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, postscale_factor=0.25),
                "halved": hvd.allreduce(1 + 2.0**-12, compression=hvd.Compression.fp16),
                "adasum": hvd.allreduce(tf.one_hot(rank, SIZE), op=hvd.Adasum),
            }

        got = mode(tf, reduce)(tf.Variable(xs[rank]))
        for op in ("mean", "sum", "min", "max", "prod"):
            assert_same(got[op].numpy(), reduced(xs, op))
        assert_same(got["scaled"].numpy(), reduced(xs) / 2)
        assert (got["halved"].dtype, got["halved"].numpy()) == (tf.float32, 1)
        assert got["adasum"].numpy().tolist() == [1, 1, 1]


def test_collectives_that_move_rows(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        uneven = [np.full((r, 2), r, np.int64) for r in range(SIZE)]
        even = samples(SIZE, (4, 2), "float32")
        sent = [np.arange(3 + 3 * r) + 10 * r for r in range(SIZE)]

        def move():
            gathered = hvd.allgather(uneven[rank])
            assert gathered.shape[1:] == [2]
            return [
                gathered,
                *hvd.grouped_allgather([even[rank], np.int32(rank)]),
                hvd.broadcast(even[rank], root_rank=1),
                hvd.reducescatter(even[rank]),
                *hvd.grouped_reducescatter([even[rank]], op=hvd.Sum),
                hvd.alltoall(sent[rank]),
                *hvd.alltoall(sent[rank], splits=[rank, rank + 1, rank + 2]),
            ]

        expected = [
            np.concatenate(uneven),
            np.concatenate(even),
            np.arange(SIZE, dtype=np.int32),
            even[1],
            np.array_split(reduced(even, "mean"), SIZE)[rank],
            np.array_split(reduced(even), SIZE)[rank],
            np.concatenate([np.split(x, SIZE)[rank] for x in sent]),
            np.concatenate([np.split(x, [r, 2 * r + 1])[rank] for r, x in enumerate(sent)]),
            np.arange(SIZE, dtype=np.int32) + rank,
        ]
        for result, wanted in zip(mode(tf, move)(), expected, strict=True):
            assert_same(result.numpy(), wanted)


def test_indexed_slices_stay_sparse(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        def reduce():
            rows = tf.IndexedSlices(
                tf.fill([rank + 1, 2], 3.0), tf.range(rank + 1), tf.constant([4, 2])
            )
            sparse, dense = hvd.grouped_allreduce([rows, tf.constant(float(rank))])
            assert isinstance(sparse, tf.IndexedSlices)
            with pytest.raises(NotImplementedError, match="IndexedSlices cannot be reduced by Max"):
                hvd.allreduce(rows, op=hvd.Max)
            return (
                tf.convert_to_tensor(sparse),
                tf.convert_to_tensor(hvd.allreduce(rows, op=hvd.Sum)),
                dense,
            )

        mean, total, dense = mode(tf, reduce)()
        assert mean.numpy().tolist() == [[3, 3], [2, 2], [1, 1], [0, 0]]
        assert total.numpy().tolist() == [[9, 9], [6, 6], [3, 3], [0, 0]]
        assert dense == 1


def test_an_average_of_indexed_slices_is_that_of_the_dense_tensors(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        indices = [[0, 1, 1], [1, 0, 2], [0, 3, 1]]
        cases = [samples(SIZE, (3, 8), dtype) for dtype in INTEGERS]
        for case in cases:
            case[2][2] = 0  # or the mean of row 1, which comes four times, might not fit
        cases.append([np.float16(65504) * np.equal(each, 0)[:, None] for each in indices])

        def average():
            group = [
                tf.IndexedSlices(tf.constant(c[rank]), tf.constant(indices[rank])) for c in cases
            ]
            return hvd.grouped_allreduce(group)

        for result, case in zip(mode(tf, average)(), cases, strict=True):
            total = np.zeros((4, case[0].shape[1]), object)
            np.add.at(total, np.concatenate(indices), np.concatenate(case).astype(object))
            expected = np.sign(total) * (abs(total) // SIZE)
            dense = np.zeros(total.shape, result.dtype.as_numpy_dtype)
            np.add.at(dense, result.indices.numpy(), result.values.numpy())
            assert_same(dense, expected.astype(case[0].dtype))
        rows = tf.IndexedSlices(tf.constant([-rank - rank // 2]), tf.constant([0]))
        assert mode(tf, hvd.allreduce)(rows, postscale_factor=6).values.numpy().tolist() == [-8]


def test_variables_and_objects(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        variables = [tf.Variable([rank, 1.0]), tf.Variable(rank), tf.keras.Variable(float(rank))]
        mode(tf, lambda: hvd.broadcast_variables(variables, root_rank=2))()
        assert [v.numpy().tolist() for v in variables] == [[2, 1], 2, 2]
        other = tf.Variable(rank)
        assert mode(tf, lambda: hvd.broadcast_([other], 1)[0] + 0)() == other == 1
        assert hvd.broadcast_object({"from": rank}, 1, None, "named") == {"from": 1}
        assert hvd.broadcast_object_fn(root_rank=2)(rank) == 2
        assert hvd.allgather_object(str(rank)) == ["0", "1", "2"]


def test_a_broadcast_gives_variables_of_every_dtype_the_roots_bits(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        def bits(rank, dtype):
            rng = np.random.default_rng(rank)
            return rng.integers(0, 2 if dtype.kind == "b" else 256, 256, np.uint8).view(dtype)

        variables = [tf.Variable(bits(rank, dtype)) for dtype in DTYPES]
        mode(tf, lambda: hvd.broadcast_variables(variables, 1))()
        for variable, dtype in zip(variables, DTYPES, strict=True):
            assert variable.numpy().tobytes() == bits(1, dtype).tobytes(), dtype


def test_process_sets_and_the_numbers_in_a_graph(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        numbers = mode(
            tf, lambda: [hvd.rank_op(), hvd.local_rank_op(), hvd.size_op(), hvd.local_size_op()]
        )
        assert [int(n) for n in numbers()] == [rank, rank, SIZE, SIZE]
        is_included = mode(tf, lambda: hvd.process_set_included_op(1))
        assert is_included() == -2
        ends = hvd.add_process_set([0, 2])
        assert is_included() == (rank != 1)
        assert hvd.size_op(ends.process_set_id) == 2

        def step(x):
            with hvd.DistributedGradientTape(tf.GradientTape(), process_set=ends) as tape:
                loss = x * rank**2
            return tape.gradient(loss, x)

        assert mode(tf, step)(tf.Variable(1.0)) == [2, 1, 2][rank]
        if ends.included():
            assert mode(tf, lambda: hvd.broadcast(rank, 2, process_set=ends))() == 2
        hvd.remove_process_set(ends)


def test_a_rank_that_has_joined_adds_zeros(on_tf, mode):
    @on_tf
    def results(tf, hvd, rank):
        step = mode(tf, lambda: hvd.allreduce(1.0, op=hvd.Sum))
        join = mode(tf, lambda: hvd.join(hvd.local_rank()) if rank else hvd.join())
        return [float(step()) for _ in range(rank + 1)], int(join())

    assert results == [([3], 2), ([3, 2], 2), ([3, 2, 1], 2)]


def test_a_mismatch_names_the_tensor_on_every_rank(on_tf, mode):
    @on_tf
    def _(tf, hvd, rank):
        kind = tf.errors.FailedPreconditionError
        message = r"(?s)disagree on allreduce 'loss'.*rank 2 .*float32\[2\]"
        with pytest.raises(kind, match=message) as caught:
            mode(tf, lambda: hvd.allreduce(tf.ones(1 + rank // 2), name="loss"))()
        assert isinstance(caught.value, commlib.MismatchError)
        assert isinstance(caught.value, tf.errors.UnknownError) == (mode(tf, len) is not len)
        assert "error id" not in f"{caught.value} {caught.value.args}"
        copy = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copy, commlib.MismatchError)
        assert "disagree on allreduce 'loss'" in str(copy)

        variables = [tf.Variable(1.0), tf.Variable(tf.ones(1 + rank // 2), name=f"odd_{rank}")]

        def step():
            with tf.GradientTape() as tape:
                loss = variables[0] * tf.reduce_sum(variables[1])
            return hvd.DistributedGradientTape(tape).gradient(loss, variables)

        for call in (step, lambda: hvd.broadcast_variables(variables, 0)):
            with pytest.raises(kind, match=f"belongs to 'odd_{rank}"):
                mode(tf, call)()
        assert hvd.allreduce(rank, op=hvd.Sum) == 3


def test_bad_arguments(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        tape = tf.GradientTape()
        for kind, message, call in [
            (ValueError, "op or average", lambda: hvd.allreduce(1.0, average=True, op=hvd.Sum)),
            (ValueError, "root_rank must be", lambda: hvd.broadcast(1.0, 3)),
            (TypeError, "cannot be sent", lambda: hvd.allgather(["text"])),
            (TypeError, "only variables", lambda: hvd.broadcast_([tf.ones(1)], 0)),
            (TypeError, "tf.GradientTape", lambda: hvd.DistributedGradientTape(None)),
            (ValueError, "no process set", lambda: hvd.size_op(7)),
            (ValueError, "cannot be fused", lambda: hvd.SyncBatchNormalization(fused=True)),
            (ValueError, "must be an instance", lambda: hvd.DistributedOptimizer("adam")),
            (
                ValueError,
                "must be layers",
                lambda: hvd.PartialDistributedGradientTape(tape, local_layers=[1]),
            ),
            (
                ValueError,
                "needs op=Average",
                lambda: hvd.DistributedGradientTape(tape, op=hvd.Sum, gradient_predivide_factor=2),
            ),
            (RuntimeError, "broadcast_variables", lambda: hvd.broadcast_global_variables(0)),
        ]:
            with pytest.raises(kind, match=message):
                call()
        assert hvd.grouped_allreduce([]) == []


def test_a_bad_argument_is_also_tensorflows_invalid_argument(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        x = tf.ones(3)
        for call in [
            lambda: hvd.broadcast(x, 3),
            lambda: hvd.alltoall(x, [-1, 2, 2]),
            lambda: hvd.alltoall(x, [1, 1]),
            lambda: hvd.reducescatter(x[0]),
            lambda: hvd.allgather(["text"]),
            lambda: hvd.allreduce(x, op=99),
            lambda: hvd.broadcast_object(0, 3),
        ]:
            with pytest.raises(tf.errors.InvalidArgumentError) as caught:
                call()
            assert isinstance(caught.value, TypeError | ValueError)
            with pytest.raises(tf.errors.InvalidArgumentError):
                tf.function(call, autograph=False)()
        # AutoGraph makes a new error of the type that it has caught.
        with pytest.raises(ValueError, match="not 99") as caught:
            tf.function(hvd.allreduce)(x, op=99)
        assert isinstance(caught.value, tf.errors.InvalidArgumentError)

        def fail():
            raise RuntimeError("of the program's own")

        with pytest.raises(tf.errors.UnknownError) as caught:
            tf.function(lambda: tf.numpy_function(fail, [], tf.bool), autograph=False)()
        assert type(caught.value) is tf.errors.UnknownError


@pytest.mark.parametrize("name", [None, "x"])
def test_an_argument_that_one_rank_rejects_fails_the_call_on_all(on_tf, mode, name):
    @on_tf
    def _(tf, hvd, rank):
        x = tf.ones(3)
        for call, good, bad in [
            (lambda op: hvd.allreduce(x, op=op, name=name), hvd.Sum, 99),
            (lambda y: hvd.allgather(y, name), x, object()),
            (lambda splits: hvd.alltoall(x, splits, name), [1, 1, 1], [1, [1]]),
            (lambda y: hvd.broadcast_variables([y], 0), tf.Variable(x), x),
        ]:
            with pytest.raises((TypeError, ValueError) if rank == 1 else commlib.MismatchError):
                mode(tf, functools.partial(call, bad if rank == 1 else good))()
            call(good)
        # AutoGraph rewrites the functions that it meets.
        assert tf.function(hvd.allreduce)(x, name=name)[0] == 1
