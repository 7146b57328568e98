"""Results and errors, called directly and under jit."""

import importlib

import numpy as np
import pytest
from harness import assert_same, reduced, samples

jax = pytest.importorskip("jax")
hvd = importlib.import_module("commlib.jax")
jnp = jax.numpy

MODES = pytest.mark.parametrize("mode", ["eager", "jit"])


def call(mode, fn, *args):
    result = (jax.jit(fn) if mode == "jit" else fn)(*args)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result))
    return jax.tree.map(np.asarray, result)


@MODES
def test_allreduce_keeps_the_tree_and_its_dtypes(on_jax, mode):
    @on_jax
    def _(rank):
        shapes = {"float32": (300, 70), "bfloat16": (5,), "int8": (), "complex64": (0, 2)}
        inputs = {dtype: samples(3, shape, dtype) for dtype, shape in shapes.items()}
        tree = [{dtype: each[rank] for dtype, each in inputs.items()}, None, ()]
        result, nothing, empty = call(mode, lambda t: hvd.allreduce(t, hvd.Sum), tree)
        assert (nothing, empty) == (None, ())
        for dtype, each in inputs.items():
            assert_same(result[dtype], reduced(each))


@MODES
def test_reductions_and_scaling(on_jax, mode):
    @on_jax
    def _(rank):
        def reductions(x):
            return [
                hvd.allreduce(x),
                hvd.allreduce(x, hvd.Sum, prescale_factor=0.5, postscale_factor=3),
                *(hvd.allreduce(x, op) for op in (hvd.Min, hvd.Max, hvd.Product)),
            ]

        assert call(mode, reductions, rank + 2.0) == [3, 13.5, 2, 4, 24]
        # Orthogonal gradients add.
        assert call(mode, lambda x: hvd.allreduce(x, hvd.Adasum), jnp.eye(3)[rank]).sum() == 3


@MODES
def test_collectives_that_move_rows(on_jax, mode):
    @on_jax
    def _(rank):
        xs, ys = samples(3, (6, 2), "int32"), samples(3, (4,), "float32")

        def move(x, y):
            return (
                hvd.allgather((x, y[0])),
                hvd.broadcast({"x": x}, root_rank=2),
                hvd.alltoall([x, x[:3]], name="exchange"),
                hvd.reducescatter((x, y), hvd.Sum),
            )

        gathered, sent, exchanged, scattered = call(mode, move, xs[rank], ys[rank])
        assert_same(gathered[0], np.concatenate(xs))
        assert_same(gathered[1], np.array([y[0] for y in ys]))
        assert_same(sent["x"], xs[2])
        assert_same(exchanged[0], np.concatenate([np.split(x, 3)[rank] for x in xs]))
        assert_same(exchanged[1], np.array([x[rank] for x in xs]))
        assert_same(scattered[0], np.array_split(reduced(xs), 3)[rank])
        assert_same(scattered[1], np.array_split(reduced(ys), 3)[rank])


def test_rows_may_be_uneven_outside_jit(on_jax):
    @on_jax
    def _(rank):
        assert hvd.allgather(np.full(rank, rank)).tolist() == [1, 2, 2]
        tree, received = hvd.alltoall({"x": np.arange(3) + 10 * rank}, splits=[0, 1, 2])
        assert tree["x"].tolist() == [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]][rank]
        assert received.tolist() == [rank] * 3
        with pytest.raises(TypeError, match="alltoall with splits cannot be traced"):
            jax.jit(lambda: hvd.alltoall(np.arange(3), splits=[1, 1, 1]))()


@MODES
def test_random_keys_can_be_broadcast(on_jax, mode):
    @on_jax
    def _(rank):
        def bits(key):
            return jax.random.bits(hvd.broadcast(key, root_rank=1))

        assert call(mode, bits, jax.random.key(rank)) == jax.random.bits(jax.random.key(1))


@MODES
def test_process_sets(on_jax, mode):
    @on_jax
    def _(rank):
        pair = hvd.add_process_set([1, 2])

        def both(x):
            return hvd.allgather(x, process_set=pair), hvd.broadcast(x, 1, process_set=pair)

        if rank:
            gathered, sent = call(mode, both, rank)
            assert (gathered.tolist(), sent) == ([1, 2], 1)
        else:
            with pytest.raises(ValueError, match="this rank is not in"):
                call(mode, both, rank)
        assert hvd.remove_process_set(pair)


def test_control_flow_communicates_only_when_it_runs(on_jax):
    @on_jax
    def _(rank):
        @jax.jit
        def step(x, i):
            return jax.lax.cond(i % 2, lambda: hvd.allreduce(x, hvd.Sum), lambda: x), None

        # Only one rank calls this, so it would wait for ever if the branch ran.
        assert rank or step(5.0, 0)[0] == 5
        assert jax.lax.scan(step, 1.0 * rank, jnp.arange(4))[0] == 9
        assert jax.lax.while_loop(lambda x: x < 20, lambda x: hvd.allreduce(x, hvd.Sum), 1) == 27


def test_calls_keep_their_order_and_run_though_their_results_are_unused(on_jax):
    @on_jax
    def _(rank):
        @jax.jit
        def step(x):
            results = []
            for i in range(6):
                # Each rank has other operands ready late, and needs other results.
                slow = jnp.linalg.matrix_power(x, 9) if i % 3 == rank else x
                results.append(hvd.allreduce(slow[0, 0] * i, hvd.Sum, name=f"call {i}"))
            return results[rank + 1]

        assert step(jnp.eye(200)) == 3 * (rank + 1)


def test_untraced_calls_come_after_queued_ones(on_jax):
    @on_jax
    def _(rank):
        slow = jax.jit(lambda x: jnp.linalg.matrix_power(x, 99)[0, 0])
        reduce = jax.jit(lambda x: hvd.allreduce(x, hvd.Sum))
        x = jnp.eye(300 if rank else 1)
        for _ in range(3):
            total = reduce(slow(x))
            assert hvd.allgather_object(rank) == [0, 1, 2]
            assert total == 3


def test_a_joined_rank_adds_zeros_to_a_jitted_step(on_jax):
    @on_jax
    def _(rank):
        step = jax.jit(lambda x: hvd.allreduce({"w": x}, hvd.Sum)["w"])
        totals = [step(1.0) for _ in range(rank + 1)]
        assert hvd.join() == 2
        assert totals == [3, 2, 1][: rank + 1]


@MODES
def test_a_mismatch_names_the_leaf_and_the_job_goes_on(on_jax, mode):
    @on_jax
    def _(rank):
        from commlib import MismatchError

        def reduce(w):
            return hvd.allreduce({"bias": w[0], "weight": w}, hvd.Sum, name="model")["bias"]

        expected = MismatchError if mode == "eager" else jax.errors.JaxRuntimeError
        for size in (4, 1 << 20):
            with pytest.raises(expected, match=r"(?s)'model'.*rank 2 .*\['weight'\]. float32\["):
                call(mode, reduce, jnp.ones(size + rank // 2))
            hvd.barrier()
            assert call(mode, reduce, jnp.ones(size)) == 3


def test_uneven_rows_under_jit_raise_on_every_rank(on_jax):
    @on_jax
    def _(rank):
        for collective in (hvd.allgather, hvd.alltoall):
            # Rank 1's result would have the right size, by chance.
            with pytest.raises(jax.errors.JaxRuntimeError, match="the ranks disagree"):
                call("jit", collective, jnp.ones(3 * (rank + 1)))
            hvd.barrier()


@MODES
def test_bad_arguments_raise_their_own_type(on_jax, mode):
    @on_jax
    def _(rank):
        for error, message, fn in [
            (TypeError, r"tree\['a'\] is not an array", lambda: hvd.allreduce({"a": "text"})),
            (TypeError, "is a random key", lambda: hvd.allreduce(jax.random.key(0))),
            (TypeError, r"mask\[0\] is bool", lambda: hvd.allreduce([True], name="mask")),
            (TypeError, "int4", lambda: hvd.broadcast(np.zeros(1, jnp.int4))),
            (ValueError, "op must be one of", lambda: hvd.allreduce(1.0, "sum")),
            (ValueError, "cannot use Adasum", lambda: hvd.reducescatter(np.ones(3), hvd.Adasum)),
            (ValueError, r"shape \(\)", lambda: hvd.reducescatter(1.0)),
            (ValueError, "among 3 ranks", lambda: hvd.alltoall(np.ones(4))),
        ]:
            with pytest.raises(error, match=message):
                call(mode, fn)


def test_a_jitted_function_outlives_shutdown(on_jax):
    @on_jax
    def _(rank):
        step = jax.jit(lambda x: hvd.allreduce(x, hvd.Sum))
        total = step(1.0)
        hvd.shutdown()
        assert total == 3
        with pytest.raises(ValueError, match=r"call init\(\) first"):
            hvd.allreduce(1.0)
        hvd.init()
        assert step(2.0) == 6


def test_the_job_goes_on_after_a_mismatch_in_a_queued_function(on_jax):
    @on_jax
    def _(rank):
        slow = jax.jit(lambda x: jnp.linalg.matrix_power(x, 99)[0])
        reduce = jax.jit(lambda x: hvd.allreduce(x, hvd.Sum))
        for _ in range(2):  # the second time, no compilation lets `slow` finish first
            with pytest.raises(jax.errors.JaxRuntimeError, match="the ranks disagree"):
                reduce(slow(jnp.eye(300 + rank))).block_until_ready()
            hvd.barrier()
            assert reduce(1.0) == 3


@MODES
@pytest.mark.parametrize("name", [None, "x"])
def test_an_argument_that_one_rank_rejects_fails_the_call_on_all(on_jax, mode, name):
    @on_jax
    def _(rank):
        x = jnp.ones(3)
        for collective, bad in [
            (hvd.allreduce, jax.random.key(0)),
            (hvd.reducescatter, jnp.ones(())),
            (hvd.alltoall, jnp.ones(4)),
        ]:

            def run(leaf, collective=collective):
                return call(mode, lambda tree: collective(tree, name=name), {"w": leaf})

            with pytest.raises((TypeError, ValueError) if rank == 1 else RuntimeError):
                run(bad if rank == 1 else x)
            hvd.barrier()
            assert (run(x)["w"] == 1).all()
