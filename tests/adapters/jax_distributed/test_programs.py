"""Sharded programs, against NumPy or the same function on one device."""

import numpy as np
import pytest
from harness import BFLOAT16, COMPLEX, DTYPES, assert_same, reduced, samples

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
from jax import lax  # noqa: E402
from jax.sharding import NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402
from sharded_jax import local, mapped, mesh_of, psum, put, run  # noqa: E402

SIZE = 4


def every_collective(x, size=SIZE):
    ring = [(i, (i + 1) % size) for i in range(size)]
    return jnp.concatenate(
        [
            psum(x),
            lax.all_gather(x, "x", tiled=True),
            lax.psum_scatter(x, "x", tiled=True),
            lax.all_to_all(x, "x", 0, 0, tiled=True),
            lax.ppermute(x, "x", ring),
        ]
    )


def expected_of_every_collective(inputs, position):
    shares = [np.split(each, len(inputs))[position] for each in inputs]
    parts = [reduced(inputs), *inputs, reduced(shares), *shares, inputs[position - 1]]
    return np.concatenate(parts)


def test_the_process_index_is_the_rank(on_mesh):
    @on_mesh
    def found(_):
        return jax.process_index(), jax.process_count(), jax.local_device_count()

    assert found == [(rank, SIZE, 1) for rank in range(SIZE)]


def test_every_collective_on_every_dtype(on_mesh):
    dtypes = [each for each in DTYPES if each not in (np.bool_, np.float16)]

    @on_mesh
    def _(rank):
        inputs = [samples(SIZE, 8, dtype) for dtype in dtypes]
        program = mapped(lambda xs: [every_collective(x) for x in xs], mesh_of())
        results = program([put(np.concatenate(each), mesh_of()) for each in inputs])
        for result, each in zip(results, inputs, strict=True):
            assert_same(local(result), expected_of_every_collective(each, rank))


@pytest.mark.parametrize("count", [4, 1 << 20])
def test_small_and_large_arrays(on_mesh, count):
    @on_mesh
    def _(rank):
        inputs = samples(SIZE, count, "float32")
        assert_same(run(every_collective, inputs), expected_of_every_collective(inputs, rank))


def test_pmax_and_pmin(on_mesh):
    dtypes = [each for each in DTYPES if each not in (*COMPLEX, np.float16)]

    @on_mesh
    def _(rank):
        inputs = [samples(SIZE, 32, dtype) for dtype in dtypes]
        program = mapped(lambda xs: [(lax.pmax(x, "x"), lax.pmin(x, "x")) for x in xs], mesh_of())
        results = program([put(np.concatenate(each), mesh_of()) for each in inputs])
        for (most, least), each in zip(results, inputs, strict=True):
            assert_same(local(most), reduced(each, "max"))
            assert_same(local(least), reduced(each, "min"))


def test_bools(on_mesh):
    @on_mesh
    def _(rank):
        inputs = samples(SIZE, 16, "bool")
        assert run(psum, inputs).tolist() == np.sum(inputs, axis=0).tolist()
        gathered = run(lambda x: lax.all_gather(x, "x", tiled=True), inputs)
        assert_same(gathered, np.concatenate(inputs))
        reduce = jax.jit(lambda x: (x.any(axis=0), x.all(axis=0), x.prod(axis=0, dtype="int32")))
        some, every, product = reduce(put(np.stack(inputs), mesh_of()))
        assert_same(local(some), np.any(inputs, axis=0))
        assert_same(local(every), np.all(inputs, axis=0))
        assert local(product).tolist() == np.prod(inputs, axis=0).tolist()


def test_a_permutation_that_leaves_ranks_out(on_mesh):
    @on_mesh
    def results(rank):
        inputs = [np.full(3, each + 1) for each in range(SIZE)]
        pairs = [(0, 2), (3, 3)]
        return run(lambda x: lax.ppermute(x, "x", pairs), inputs, mesh_of([3, 1, 2, 0])).tolist()

    assert results == [[4] * 3, [0] * 3, [1] * 3, [0] * 3]


def test_the_axes_of_a_mesh(on_mesh):
    @on_mesh
    def _(rank):
        grid = np.array([[2, 0], [1, 3]])
        inputs = samples(SIZE, 4, "int32")
        ((row, column),) = np.argwhere(grid == rank)
        for names, members, position in [
            (("x", "y"), [column, column + 2], row),
            (("y", "x"), [2 * row, 2 * row + 1], column),
        ]:
            result = run(lambda x: every_collective(x, 2), inputs, mesh_of(grid, names))
            expected = expected_of_every_collective([inputs[i] for i in members], position)
            assert_same(result, expected)


def test_meshes_of_some_ranks(on_mesh):
    """XLA asks for the groups 0, 1 and 0, 2 in the same words, and the others make no call."""

    @on_mesh
    def _(rank):
        for ranks in [[0, 1], [0, 2], [2, 0], [3, 1, 2], [rank]]:
            if rank in ranks:
                inputs = samples(len(ranks), 6, "float32", *ranks)
                program = lambda x, size=len(ranks): every_collective(x, size)  # noqa: B008, E731
                expected = expected_of_every_collective(inputs, ranks.index(rank))
                assert_same(run(program, inputs, mesh_of(ranks)), expected)


def test_groups_within_an_axis(on_mesh):
    @on_mesh
    def results(rank):
        def sums(x):
            groups = ([[0, 3], [2, 1]], [[0], [1], [2], [3]])
            return jnp.concatenate([lax.all_gather(x[0], "x", axis_index_groups=g) for g in groups])

        return run(sums, [np.array([10**each]) for each in range(SIZE)]).tolist()

    assert results == [[1, 1000, 1], [100, 10, 10], [100, 10, 100], [1, 1000, 1000]]


def test_programs_run_in_another_order_than_they_were_compiled(on_mesh):
    @on_mesh
    def results(rank):
        programs = {}
        for other in (3, 2, 1):
            if rank in (0, other):
                mesh = mesh_of([other, 0])
                x = put(np.array([10**other, 1]), mesh)
                programs[other] = mapped(psum, mesh).lower(x).compile(), x
        # Rank 0 never runs the first.
        return [local(f(x)).item() for other, (f, x) in sorted(programs.items()) if other != 3]

    assert results == [[11, 101], [11], [101], []]


def test_a_program_that_is_sharded_automatically(on_mesh):
    @on_mesh
    def _(rank):
        def loss(layers, x):
            x, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, layers)
            return jnp.sum(jnp.roll(x, 3, axis=0).T @ x)

        rng, mesh = np.random.default_rng(0), mesh_of([[0, 1], [2, 3]], ("data", "model"))
        layers, x = rng.normal(0, 0.1, (3, 64, 64)), rng.normal(size=(16, 64))
        whole = NamedSharding(mesh, P())
        step = jax.jit(jax.value_and_grad(loss), out_shardings=whole)
        results = step(put(layers, mesh, P(None, "data", "model")), put(x, mesh, P("data")))
        for result, expected in zip(results, jax.value_and_grad(loss)(layers, x), strict=True):
            np.testing.assert_allclose(local(result), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("has_callback", [False, True])
def test_a_loop_and_the_collectives_beside_it_keep_their_order(on_mesh, has_callback):
    """Left to itself XLA runs them side by side, and ranks would add up different arrays."""
    if has_callback and jax.__version_info__ < (0, 8, 3):
        pytest.skip("an older JAX cannot deserialize a program that has a callback")

    @on_mesh
    def _(rank):
        check_loop_beside_collectives(rank, lambda compiled: compiled, has_callback)


def test_they_keep_it_in_a_program_that_was_serialized(on_mesh):
    @on_mesh
    def _(rank):
        from jax.experimental.serialize_executable import deserialize_and_load, serialize

        check_loop_beside_collectives(rank, lambda each: deserialize_and_load(*serialize(each)))


def check_loop_beside_collectives(rank, reload, has_callback=False):
    def function(xs):
        a, b, c = xs
        if has_callback:
            jax.debug.callback(lambda _: None, a[0, 0])
        for _ in range(3):
            c += jnp.tanh(c @ c) / 4
        loop = lax.fori_loop(0, 3, lambda _, y: a + psum(jnp.sin(y @ y)), a)
        return loop, psum(b @ b), lax.pmax(c, "x")

    inputs = list(np.random.default_rng(0).normal(0, 0.005, (3, SIZE, 256, 256)).astype("f4"))
    expected = jax.vmap(function, axis_name="x")(inputs)
    xs = [put(np.vstack(each), mesh_of()) for each in inputs]
    program = reload(mapped(function, mesh_of()).lower(xs).compile())
    for _ in range(30):
        for result, each in zip(program(xs), expected, strict=True):
            np.testing.assert_allclose(local(result), each[rank], atol=1e-5)


def test_branches_and_nested_loops(on_mesh):
    def program(x):
        def outer(i, carried):
            one = lax.fori_loop(0, i, lambda _, y: y + psum(y) % 7, carried)
            other = lax.cond(i % 2, lambda y: y + lax.pmax(y, "x"), lambda y: y, x)
            return one + other + psum(carried) % 5

        return lax.fori_loop(0, 4, outer, x) + psum(x)

    @on_mesh
    def _(rank):
        inputs = np.random.default_rng(0).integers(100, size=(SIZE, 4096))
        assert_same(
            run(program, inputs), np.asarray(jax.vmap(program, axis_name="x")(inputs)[rank])
        )


def test_programs_that_are_dispatched_without_waiting(on_mesh):
    @on_mesh
    def _(rank):
        mesh = mesh_of()
        small, large = (put(np.arange(SIZE * count), mesh) for count in (1, 1 << 16))
        program = mapped(psum, mesh)
        results = [program(x) for _ in range(20) for x in (large, small)]
        for result in results:
            count = len(local(result))
            assert_same(local(result), np.arange(SIZE * count).reshape(SIZE, -1).sum(axis=0))


@pytest.mark.parametrize("is_ahead_of_time", [False, True])
def test_threads_that_take_turns_keep_their_order(on_mesh, is_ahead_of_time):
    """XLA has a queue for each thread, so a quick program could overtake a slow one."""

    @on_mesh
    def _(rank):
        from concurrent.futures import ThreadPoolExecutor

        def late_sum(arguments):
            x, steps = arguments
            return psum(lax.fori_loop(0, steps[0], lambda _, y: y + jnp.sin(y) * 1e-20, x))

        mesh = mesh_of()
        calls = [
            (put(np.full(SIZE << 16, 10.0**i), mesh), put(50 * (np.arange(SIZE) == i), mesh))
            for i in range(3)
        ]
        program = mapped(late_sum, mesh)
        program = program.lower(calls[0]).compile() if is_ahead_of_time else program
        local(program(calls[0]))
        with ThreadPoolExecutor(1) as second, ThreadPoolExecutor(1) as third:
            for _ in range(3):
                results = [
                    program(calls[0]),
                    second.submit(program, calls[1]).result(),
                    third.submit(program, calls[2]).result(),
                ]
                assert [local(each)[0] for each in results] == [4, 40, 400]


def test_pmap(on_mesh):
    @on_mesh
    def results(rank):
        def sums(x):
            return psum(x), lax.all_gather(x, "x", axis_index_groups=[[1, 2], [3, 0]])

        return [local(each).ravel().tolist() for each in jax.pmap(sums, "x")(np.array([rank]))]

    assert results == [[[6], pair] for pair in ([3, 0], [1, 2], [1, 2], [3, 0])]


def test_a_deserialized_program(on_mesh):
    @on_mesh
    def results(rank):
        from jax.experimental import serialize_executable

        from commlib.jax.distributed import _compat

        mesh = mesh_of([0, 1, 2, 3])
        x = put(np.arange(SIZE), mesh)
        program = mapped(
            lambda x: lax.all_gather(x[0], "x", axis_index_groups=[[3, 2], [1, 0]]), mesh
        )
        with _compat.unobserved():  # As if another process had compiled it.
            serialized = serialize_executable.serialize(program.lower(x).compile())
        return local(serialize_executable.deserialize_and_load(*serialized)(x)).tolist()

    assert results == [[1, 0], [1, 0], [3, 2], [3, 2]]


def test_multihost_utils(on_mesh):
    @on_mesh
    def _(rank):
        from jax.experimental import multihost_utils

        multihost_utils.sync_global_devices("here")
        assert multihost_utils.process_allgather(np.int32(rank)).tolist() == [0, 1, 2, 3]
        tree = {"w": np.full(3, rank + 0.5), "b": np.full(2, rank + 1, BFLOAT16)}
        tree = multihost_utils.broadcast_one_to_all(tree, is_source=rank == 2)
        assert (tree["w"].tolist(), tree["b"].tolist()) == ([2.5] * 3, [3] * 2)
        multihost_utils.assert_equal(tree["w"])


def test_the_coordination_service_works_through_the_relay(on_mesh):
    @on_mesh
    def _(rank):
        from jax._src.distributed import global_state

        client, values = global_state.client, samples(SIZE, 1 << 20, "uint8")
        client.key_value_set_bytes(f"test/{rank}", values[rank].tobytes())
        client.wait_at_barrier("test", 60_000)
        other = (rank + 1) % SIZE
        found = client.blocking_key_value_get_bytes(f"test/{other}", 60_000)
        assert found == values[other].tobytes()


def test_beside_other_communicators(on_mesh):
    @on_mesh
    def results(rank):
        import commlib
        import commlib.jax as hvd

        hvd.init()
        with commlib.init() as comm:
            total = run(psum, [np.ones(1)] * SIZE)
            total = jax.jit(lambda x: hvd.allreduce(x, hvd.Sum))(comm.allreduce(total))
        hvd.shutdown()
        return run(psum, [np.asarray(total)] * SIZE).item()

    assert results == [SIZE**4] * SIZE


def test_float16_is_gathered(on_mesh):
    @on_mesh
    def _(rank):
        from jax.experimental import multihost_utils

        def in_a_loop(x):
            return lax.fori_loop(0, 3, lambda _, y: lax.all_gather(y, "x")[::-1, 0], x)

        inputs = samples(SIZE, SIZE, "float16")
        assert_same(multihost_utils.process_allgather(inputs[rank]), np.stack(inputs))
        expected = jax.vmap(in_a_loop, axis_name="x")(np.stack(inputs))[rank]
        assert_same(run(in_a_loop, inputs), np.asarray(expected))


def test_a_reduction_of_float16_is_refused_before_anything_runs(on_mesh):
    @on_mesh
    def _(rank):
        inputs = samples(SIZE, 4, "float16")
        for collective in (psum, lambda x: lax.psum_scatter(x, "x", tiled=True)):
            with pytest.raises(TypeError, match=r"float16, which XLA cannot.*to float32"):
                run(collective, inputs)
        swap = [(each, each ^ 1) for each in range(SIZE)]
        assert_same(run(lambda x: lax.ppermute(x, "x", swap), inputs), inputs[rank ^ 1])


def test_a_count_that_xla_would_cut_short_is_refused(on_mesh):
    @on_mesh
    def _(rank):
        mesh = mesh_of()
        x = jax.ShapeDtypeStruct([SIZE << 30], "float32", sharding=NamedSharding(mesh, P("x")))
        program = mapped(lambda x: lax.ppermute(x, "x", [(0, 1)]), mesh)
        with pytest.raises(ValueError, match="4,294,967,296 bytes for a rank"):
            program.lower(x).compile()
