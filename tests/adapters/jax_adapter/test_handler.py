"""Compiled functions after their first call, when XLA's handler runs them without Python."""

import contextlib
import importlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from harness import assert_same, reduced, samples
from spawning import COMMLIB

from commlib import MismatchError

jax = pytest.importorskip("jax")
hvd = importlib.import_module("commlib.jax")
jnp = jax.numpy

# Before that, JAX leaves its fast path for a function with a callback, even in a branch.
HAS_FAST_CALLBACKS = jax.__version_info__ >= (0, 7, 2)
# Before that, a function on the CPU passes a token, which only the slow path can do.
HAS_FAST_PATH = jax.__version_info__ >= (0, 6, 2)


@contextlib.contextmanager
def python_calls():
    """List the Python functions that this thread enters, and the handler's calls on any thread."""
    native, calls = importlib.import_module("commlib.jax.native"), []
    run = native._Site.run

    def counted(site, invocation):
        calls.append("handler")
        run(site, invocation)

    def note(frame, event, _):
        if HAS_FAST_PATH and event == "call" and "jax" in frame.f_code.co_filename.split(os.sep):
            calls.append(frame.f_code.co_name)

    with mock.patch.object(native._Site, "run", counted):
        sys.setprofile(note)
        try:
            yield calls
        finally:
            sys.setprofile(None)
            hvd.barrier()


def summing(**options):
    """Return a jitted sum that has run."""
    total = jax.jit(lambda x: hvd.allreduce(x, hvd.Sum, **options))
    assert total(jnp.ones(())) == hvd.size()
    return total


def slowly(x, is_slow):
    """Return `x`, some milliseconds later."""
    return x * jnp.linalg.matrix_power(jnp.eye(300) + 0 * x, 99)[0, 0] if is_slow else x


def everything(tree):
    rows = tree["rows"]
    return {
        "sum": hvd.allreduce(tree, hvd.Sum),
        "scaled": hvd.allreduce([rows, tree["half"]], hvd.Sum, "scaled", 0.5, 4),
        "max": hvd.allreduce(tree["count"], hvd.Max),
        "gathered": hvd.allgather([rows, tree["count"]]),
        "sent": hvd.broadcast(tree, 1, name="sent"),
        "exchanged": hvd.alltoall([rows, rows], name="exchanged"),
        "scattered": hvd.reducescatter([rows[:4], tree["large"]], hvd.Sum),
    }


def check_everything(function, rank):
    shapes = {
        "rows": ((6, 2), "float32"),
        "large": ((300, 70), "float32"),
        "scalar": ((), "float32"),
        "empty": ((0, 2), "float32"),
        "half": ((5,), "bfloat16"),
        "count": ((3,), "int32"),
        "more": ((2,), "int32"),
    }
    inputs = {key: samples(3, *spec) for key, spec in shapes.items()}
    rows = inputs["rows"]
    result = jax.device_get(function({key: each[rank] for key, each in inputs.items()}))
    for key, each in inputs.items():
        assert_same(result["sum"][key], reduced(each))
        assert_same(result["sent"][key], each[1])
    assert_same(result["scaled"][0], reduced(rows) * 2)
    assert_same(result["scaled"][1], reduced([x + x for x in inputs["half"]]))
    assert_same(result["max"], reduced(inputs["count"], "max"))
    assert_same(result["gathered"][0], np.concatenate(rows))
    assert_same(result["gathered"][1], np.concatenate(inputs["count"]))
    assert_same(result["exchanged"][1], np.concatenate([np.split(x, 3)[rank] for x in rows]))
    assert_same(result["scattered"][0], np.array_split(reduced(rows)[:4], 3)[rank])
    assert_same(result["scattered"][1], np.array_split(reduced(inputs["large"]), 3)[rank])


def test_no_python_runs_after_the_first_call(on_jax):
    @on_jax
    def _(rank):
        function = jax.jit(everything)

        def watched(tree):
            tree = jax.device_put(tree)
            function(tree)
            hvd.barrier()  # which does not cost the next call its fast path
            with python_calls() as calls:
                for _ in range(12):  # so that the numbers of the unnamed ones gain digits
                    result = function(tree)
            assert calls == []
            return result

        check_everything(watched, rank)


def test_an_optimizer_needs_python_only_to_compare_the_replicas(on_jax):
    optax = pytest.importorskip("optax")

    @on_jax
    def _(rank):
        optimizer = hvd.DistributedOptimizer(optax.sgd(1.0))
        step = jax.jit(lambda w, g: w + optimizer.update(g, optimizer.init(w), w)[0])
        gradient = jnp.full(2, 1.0 * rank)
        weights = step(step(jnp.zeros(2), gradient), gradient)
        for steps, comparisons in [(7, 0), (1, 1), (199, 0), (1, 1)]:
            hvd.barrier()
            with python_calls() as calls:
                for _ in range(steps):
                    weights = step(weights, gradient)
            assert calls.count("handler") == comparisons
            assert comparisons or not HAS_FAST_CALLBACKS or calls == []
        assert weights.tolist() == [-210, -210]


def test_xla_passes_its_own_buffers(on_jax):
    @on_jax
    def _(rank):
        for collective in (hvd.allreduce, hvd.broadcast, hvd.allgather, hvd.alltoall):
            compiled = jax.jit(collective).lower(jnp.ones((3000, 100))).compile()
            targets = re.findall(r'custom_call_target="(\w+)"', compiled.as_text())
            assert targets == ["commlib_collective"]
            assert compiled.memory_analysis().temp_size_in_bytes < 4096


def test_ranks_inside_and_outside_jit_match(on_jax):
    @on_jax
    def _(rank):
        function = jax.jit(everything)
        for outside in (None, 0, 2, None):
            check_everything(everything if rank == outside else function, rank)


def test_uneven_rows_raise_on_every_rank_if_one_is_inside_jit(on_jax):
    @on_jax
    def _(rank):
        for inside in range(3):
            gather = jax.jit(hvd.allgather) if rank == inside else hvd.allgather
            kind = jax.errors.JaxRuntimeError if rank == inside else MismatchError
            with pytest.raises(kind, match=r"(?s)disagree.*rank 2 .*float32\[3\]"):
                gather(jnp.ones(2 + rank // 2)).block_until_ready()
            hvd.barrier()
        # Under vmap it is traced, but runs in Python.
        gather = jax.vmap(hvd.allgather, 1, 1) if rank else hvd.allgather
        assert gather(jnp.full((1, 1), rank)).tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("transport", ["mixed", "ucx"])
@pytest.mark.parametrize("start_jax", ["cpu"], indirect=True)
def test_they_match_between_hosts(start_jax, new_job, transport):
    job = new_job(3, transport)
    job.run(start_jax, connect=False)

    def body(rank):
        check_everything(jax.jit(everything) if rank else everything, rank)
        total, x = summing(), jnp.ones(())
        with python_calls() as calls:
            totals = [total(x) if rank else hvd.allreduce(x, hvd.Sum) for _ in range(3)]
        assert totals == [3] * 3
        assert not (rank and calls)
        totals = [total(x) for _ in range(rank)]
        assert hvd.join() == 2
        assert totals == [2, 1][:rank]

    job.run(body, connect=False)


def test_other_effects_and_a_loops_condition_work_beside_it(on_jax):
    @on_jax
    def _(rank):
        seen = []

        def step(x):
            x = jax.lax.while_loop(lambda x: hvd.allreduce(x, hvd.Max) < 4, lambda x: x + 1, x)
            jax.debug.callback(lambda x: seen.append(int(x)), x, ordered=True)
            return hvd.allreduce(x, hvd.Sum)

        step = jax.jit(step, donate_argnums=0)
        assert [step(jnp.float32(rank)) for _ in range(2)] == [9, 9]
        jax.effects_barrier()
        assert seen == [rank + 2] * 2
        with pytest.raises((ValueError, NotImplementedError), match=r"serializ|Effect"):
            importlib.import_module("jax.export").export(jax.jit(hvd.allreduce))(1.0)


def test_a_result_outside_jit_is_committed_only_if_its_input_was(on_jax):
    @on_jax
    def _(rank):
        x = jnp.ones(3)
        for given in (x, jax.device_put(x, *x.devices())):
            result = hvd.allreduce(given)
            assert (result.committed, result.devices()) == (given.committed, x.devices())


def test_functions_run_in_the_order_of_their_calls(on_jax):
    @on_jax
    def _(rank):
        # Calls in another order would still match, and give wrong sums.
        quick = summing()
        slow = jax.jit(lambda x: hvd.allreduce(slowly(x, True), hvd.Sum))
        late = jax.jit(lambda x: slowly(x, True))
        unused = jax.jit(lambda x: (hvd.allreduce(slowly(x, True), hvd.Sum), None)[1])
        ways = [quick, slow, lambda x: quick(late(x)), unused]
        values = [jnp.float32(10**i) for i in range(4)]
        for turn in range(12):
            totals = [ways[(i + rank + turn) % 4](x) for i, x in enumerate(values)]
            assert all(total is None or total == 3 * 10**i for i, total in enumerate(totals))


def test_calls_keep_their_order_as_they_pass_between_threads(on_jax):
    @on_jax
    def _(rank):
        total, late = summing(), jax.jit(lambda x: slowly(x, True))
        compiled = total.lower(jnp.ones(())).compile()
        in_callback = jax.jit(lambda x: hvd.allreduce(x.astype(int)) * 3)
        values = [jnp.ones(()), jnp.ones(()) * 100]

        def queued(function):
            x = late(values[0])
            return function(x.block_until_ready() if rank else x)

        def here(call, *args):
            return call(*args)

        def on_new_thread(call, *args):
            with ThreadPoolExecutor(1) as once:
                return once.submit(call, *args).result()

        with ThreadPoolExecutor(1) as pool:

            def in_pool(call, *args):
                return pool.submit(call, *args).result()

            for first, second in itertools.product([here, on_new_thread, in_pool], repeat=2):
                for later in (total, compiled, in_callback, lambda x: hvd.allreduce(x, hvd.Sum)):
                    for earlier in (total, compiled):
                        assert [first(queued, earlier), second(later, values[1])] == [3, 300]

            def watched():
                with python_calls() as calls:
                    total(values[0])
                return calls

            assert in_pool(watched) == here(watched) == []


def test_another_thread_computes_while_a_collective_waits(on_jax, tmp_path):
    @on_jax
    def _(rank):
        total, late = summing(), jax.jit(lambda x: slowly(x, True))
        x = late(jnp.ones(()))
        total(x).block_until_ready()
        while rank and not (tmp_path / "computed").exists():
            time.sleep(0.01)

        def compute():
            time.sleep(0.2)
            assert late(x) == 1
            (tmp_path / "computed").touch()

        with ThreadPoolExecutor(1) as pool:
            computed = pool.submit(compute)
            assert total(late(x)) == 3
            computed.result()


def test_independent_calls_in_a_function_keep_their_order(on_jax):
    @on_jax
    def _(rank):
        def total(x):
            return hvd.allreduce(x, hvd.Sum)

        nestings = [
            total,
            jax.jit(total),
            lambda x: jax.lax.cond(x > 0, total, lambda x: x, x),
            lambda x: jax.lax.map(total, x[None])[0],
        ]

        @jax.jit
        def step(xs):
            return [nestings[i % 4](slowly(x, i % 3 == rank)) for i, x in enumerate(xs)][::-1]

        for _ in range(5):
            assert step([1.0 + i for i in range(12)]) == [3 * i for i in range(12, 0, -1)]


def test_a_mismatch_stops_the_functions_that_are_queued_behind_it(on_jax):
    @on_jax
    def _(rank):
        total = summing()
        delayed = jax.jit(lambda x: hvd.allreduce(x * slowly(x.sum(), rank == 0), hvd.Sum))
        for size in (1, 2):
            delayed(jnp.ones(size))

        def mismatched():
            first = delayed(jnp.ones(1 + rank // 2))
            total(jnp.ones(()))  # which a rank that has raised by now does not call
            first.block_until_ready()

        for _ in range(2):
            message = r"(?s)MismatchError: the ranks disagree.*rank 2 .*float32\[2\]"
            with pytest.raises(jax.errors.JaxRuntimeError, match=message):
                mismatched()
            hvd.barrier()
            assert total(jnp.ones(())) == 3


def test_an_error_keeps_its_type_on_the_fast_path(on_jax):
    @on_jax
    def _(rank):
        total, tracer = summing(name="x"), sys.gettrace()
        total(jnp.ones(2))
        x = jnp.ones(2 if rank else ())
        for _ in range(2):  # the second only repeats the error
            with pytest.raises(jax.errors.JaxRuntimeError, match=r"disagree.*\[error id \w+\]"):
                total(x).block_until_ready()
        assert sys.gettrace() in (tracer, None)
        hvd.barrier()


def test_effects_barrier_waits_and_raises(on_jax):
    @on_jax
    def _(rank):
        step = jax.jit(lambda x: hvd.allreduce(x * slowly(x.sum(), True), hvd.Sum))
        for size in (1, 2, 1):
            result = step(jnp.ones(size))
        jax.effects_barrier()
        assert result.is_ready()
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # if it runs at once
            step(jnp.ones(1 + rank // 2))
        with pytest.raises(jax.errors.JaxRuntimeError, match="the ranks disagree"):
            jax.effects_barrier()
        hvd.barrier()


def test_ranks_join_at_different_steps(on_jax):
    @on_jax
    def _(rank):
        step = jax.jit(lambda x: hvd.allreduce([x, 2 * x, jnp.full(5000, x)], hvd.Sum))
        for _ in range(2):
            totals = [step(1.0) for _ in range(3 + 2 * rank)]
            assert hvd.join() == 2
            expected = [3, 3, 3, 2, 2, 1, 1][: len(totals)]
            assert [(a, b, c[-1]) for a, b, c in totals] == [(n, 2 * n, n) for n in expected]


def test_a_callback_may_communicate(on_jax):
    @on_jax
    def _(rank):
        summing()

        def ranks():
            return np.int32(sum(hvd.allgather_object(rank)))

        @jax.jit
        def step(x):
            return slowly(x, True) + jax.experimental.io_callback(ranks, jnp.int32(0))

        assert step(1.0) == 4


def test_the_timeline_has_compiled_calls(on_jax, tmp_path):
    @on_jax
    def _(rank):
        total = summing(name="x")
        hvd.start_timeline(tmp_path / "timeline.json")
        assert [total(jnp.ones(())) for _ in range(3)] == [3] * 3
        hvd.stop_timeline()

    events = json.loads((tmp_path / "timeline.json").read_text())
    assert sum(event["name"] == "ALLREDUCE" for event in events) == 3


def test_a_stall_names_the_rank_and_then_its_death_does(start_jax, new_job):
    job = new_job(3)
    job.run(lambda _: os.environ.update(COMMLIB_STALL_WARNING="0.3"), connect=False)
    job.run(start_jax, connect=False)
    job.run(lambda _: setattr(hvd, "kept_by_test", summing(name="loss")), connect=False)
    earlier = len(job.stderr(0))

    def body(rank):
        from commlib import PeerLostError
        from commlib.training.callback_errors import original_of

        if rank == 1:
            time.sleep(300)
        with pytest.raises(jax.errors.JaxRuntimeError, match="for allreduce 'loss'") as info:
            hvd.kept_by_test(jnp.ones(())).block_until_ready()
        original = original_of(str(info.value))
        assert isinstance(original, PeerLostError)
        return original.ranks

    job.start(body, connect=False)
    deadline = time.monotonic() + 100
    while "waiting for rank 1 to submit allreduce 'loss'" not in job.stderr(0)[earlier:]:
        assert time.monotonic() < deadline, job.stderr(0)
        time.sleep(0.05)
    os.kill(job.pid(1), signal.SIGKILL)
    assert [list(ranks) for ranks in job.results([0, 2])] == [[1], [1]]


@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.parametrize("start_jax", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_a_gpus_arrays_go_through_nccl(start_jax, new_job, tmp_path, mode):
    job = new_job(2)
    logging = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "COLL"}
    logging["NCCL_DEBUG_FILE"] = str(tmp_path / "nccl.%p")
    job.run(lambda _: os.environ.update(logging), connect=False)
    job.run(start_jax, connect=False)

    def body(rank):
        reduce = hvd.allreduce if mode == "eager" else jax.jit(hvd.allreduce)
        tree = [jnp.full(100_000, 2.0 * rank), jnp.full(23_456, 4.0 * rank)]
        for _ in range(3):
            first, second = reduce(tree)
        return np.unique(first).tolist(), np.unique(second).tolist()

    assert job.run(body, connect=False) == [([1], [2])] * 2
    log = (tmp_path / f"nccl.{job.pid(0)}").read_text()
    assert len(re.findall(r"AllReduce: .* count 123456 ", log)) == 3  # both leaves, fused


@pytest.mark.parametrize("start_jax", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_a_call_does_not_wait_for_the_gpu_and_an_abort_leaves_nan(start_jax, new_job):
    job = new_job(2)
    job.run(start_jax, connect=False)

    def body(rank):
        from commlib import PeerLostError

        def power(matrix):
            for _ in range(60):  # over a second in all
                matrix = matrix @ matrix
            return matrix[0, 0]

        total, x = summing(), jnp.eye(8192) if rank else jnp.ones(())
        busy = jax.jit(power if rank else jnp.copy).lower(x).compile()
        hvd.barrier()
        result = total(busy(x))
        if rank:
            time.sleep(0.2)
            os._exit(1)
        assert not result.is_ready()
        assert np.isnan(result)
        with pytest.raises(PeerLostError):
            hvd.barrier()

    job.start(body, connect=False)
    job.results([0])


PROGRAM = """
from concurrent.futures import ThreadPoolExecutor
import jax, jax.numpy as jnp
import commlib.jax as hvd

hvd.init()
step = jax.jit(lambda x: -hvd.allreduce(jnp.linalg.matrix_power(x, 99)[0, 0], hvd.Sum))
x = jnp.eye(600 if hvd.rank() else 2)
inputs = jax.device_put(x, jax.devices()[0]), jax.device_put(-x, jax.devices()[-1])
with ThreadPoolExecutor(1) as pool:
    calls = [step, lambda x: pool.submit(step, x).result(), step] * 2
    totals = [call(each) for call, each in zip(calls, inputs * 3)]
if hvd.rank() == 0:  # the other rank exits with its steps still queued
    print(*map(int, totals))
"""


@pytest.mark.parametrize("devices", [1, 2])
def test_queued_functions_run_in_order_before_exit(devices, tmp_path):
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [*COMMLIB, "run", "-n", "2", sys.executable, "-c", PROGRAM]
    for _ in range(2 if devices == 1 else 1):  # the second time from the compilation cache
        output = subprocess.check_output(command, env=env, text=True, timeout=170)
        assert "-2 2 -2 2 -2 2" in output
        assert list(tmp_path.glob("jit__lambda*"))
