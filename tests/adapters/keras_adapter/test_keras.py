"""One module, so that each back end's ranks are started once."""

import os
import runpy
import zipfile
from pathlib import Path
from unittest import mock

import adapter_checks
import numpy as np
import pytest
from gpus import require_gpu

import commlib
from commlib.bench.worker.sharing import share_gpu

EXAMPLE = Path(__file__).parents[3] / "examples" / "keras_digits.py"
BATCH = 8
X, Y = np.random.default_rng(0).normal(size=(2, 4 * BATCH, 3)).astype("float32")


def network(keras, seed, optimizer, width=4, **arguments):
    def dense(units, **more):
        return keras.layers.Dense(units, kernel_initializer="zeros", **more)

    model = keras.Sequential([keras.Input([3]), dense(width, activation="tanh"), dense(3)])
    # From NumPy, since JAX would compile its generator for each shape.
    rng = np.random.default_rng(seed)
    for layer in model.layers:
        layer.kernel.assign(rng.normal(0, 0.5, layer.kernel.shape).astype("float32"))
    model.compile(optimizer, "mse", **arguments)
    return model


def fit(model, *callbacks, rank=None, batch=BATCH, **arguments):
    """Train on this rank's half of each batch, or with no rank on all of it."""
    rows, batch = (slice(None), batch) if rank is None else (slice(rank, None, 2), batch // 2)
    arguments |= {"shuffle": False, "verbose": 0, "callbacks": list(callbacks)}
    return model.fit(X[rows], Y[rows], batch, **arguments).history


def array(keras, tensor):
    return keras.ops.convert_to_numpy(tensor)


def assert_same_weights(model, expected, tolerance=1e-5):
    for ours, theirs in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)


def assert_ranks_agree(hvd, model):
    first, second = hvd.allgather_object([weight.tobytes() for weight in model.get_weights()])
    assert first == second


def check_whole_batch(keras, hvd, rank):
    def adam():
        return keras.optimizers.Adam(0.01, global_clipnorm=0.5)

    alone = network(keras, 0, adam())
    expected = fit(alone, epochs=2)
    model = network(keras, rank, hvd.DistributedOptimizer(adam(), gradient_predivide_factor=4))
    start = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    history = fit(model, start, hvd.callbacks.MetricAverageCallback(), rank=rank, epochs=2)
    assert_same_weights(model, alone, 1e-4)
    assert_ranks_agree(hvd, model)
    assert history["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_ranks_reach_the_weights_of_one_process_on_the_whole_batch(on_keras):
    on_keras(check_whole_batch)


def test_on_pytorch_an_aborted_gpu_call_is_raised_before_the_step(on_keras, backend):
    if backend != "torch":
        pytest.skip("the other back ends wait for the GPU in each call")

    @on_keras
    def _(keras, hvd, rank):
        model = network(keras, 0, hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)))
        abort = commlib.CommError("aborted on the GPU")
        with (
            mock.patch.object(commlib.Communicator, "_await_device", side_effect=abort),
            pytest.raises(commlib.CommError),
        ):
            fit(model, rank=rank)
        assert_same_weights(model, network(keras, 0, "sgd"), 0)
        hvd.shutdown()


@pytest.mark.gpu
def test_ranks_on_gpus_reach_the_weights_of_one_process(backend, new_job):
    require_gpu()

    def has_run(rank):
        os.environ.update(KERAS_BACKEND=backend, NVIDIA_TF32_OVERRIDE="0")
        share_gpu()  # Keras takes the first one.
        import keras

        import commlib.keras as hvd

        tensor = keras.ops.ones(1) + 1
        if not any(kind in str(tensor.device).lower() for kind in ("gpu", "cuda")):
            return False
        hvd.init()
        check_whole_batch(keras, hvd, rank)
        return True

    if not all(new_job(2).run(has_run, connect=False)):
        pytest.skip(f"{backend} sees no GPU")


@pytest.mark.parametrize("is_averaged", [False, True])
def test_accumulated_passes_are_one_large_batch_and_one_allreduce(on_keras, is_averaged):
    @on_keras
    def _(keras, hvd, rank):
        from commlib.training.negotiator import Negotiator

        alone = network(keras, 0, keras.optimizers.SGD(0.1 if is_averaged else 0.2, 0.9))
        fit(alone, batch=2 * BATCH)
        optimizer = hvd.DistributedOptimizer(
            keras.optimizers.SGD(0.1, 0.9),
            backward_passes_per_step=2,
            average_aggregated_gradients=is_averaged,
        )
        model, calls, submit = network(keras, 0, optimizer), [], Negotiator.submit
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Negotiator, "submit", lambda *args: calls.append(1) or submit(*args))
            patch.setattr(Negotiator, "_grant_lease", lambda *_: None)  # JAX would not submit
            fit(model, rank=rank)
        assert len(calls) == 2
        assert_same_weights(model, alone)
        assert_ranks_agree(hvd, model)


def linear(keras, optimizer):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([2]), layer])
    model.compile(optimizer, "mae")
    return model


def change(model, rank, passes, *callbacks):
    """In each pass the gradient is -1 for weight number `rank`, and 0 for the other."""
    before = model.get_weights()[0].copy()
    x, y = np.eye(2)[[rank] * passes], np.full((passes, 1), 99.0)
    model.fit(x, y, 1, verbose=0, callbacks=list(callbacks))
    return (model.get_weights()[0] - before).ravel().tolist()


def test_the_broadcast_keeps_each_ranks_accumulated_gradients(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        start = hvd.callbacks.BroadcastGlobalVariablesCallback
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=2)
        model = linear(keras, optimizer)
        # The second call begins in the middle of an update.
        assert change(model, rank, 3, start(0)) == [1, 1]
        assert change(model, rank, 2, start(0)) == [1, 1]
        # Passes from another history are dropped, as when only the root has loaded a checkpoint.
        optimizer.variables[0].assign(7 if rank == 0 else 5)
        assert change(model, rank, 1, start(0)) == [1.5, 0.5]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param({"op": 1}, 2, id="Sum"),
        pytest.param({}, 1, id="Average", marks=pytest.mark.thorough),
        pytest.param({"op": 2}, 2, id="Adasum", marks=pytest.mark.thorough),
        pytest.param({"average_aggregated_gradients": True}, 0.5, marks=pytest.mark.thorough),
    ],
)
def test_a_reloaded_model_takes_the_same_steps(on_keras, tmp_path, options, expected):
    @on_keras
    def _(keras, hvd, rank):
        path, sgd = tmp_path / f"{rank}.keras", keras.optimizers.SGD(1.0)
        model = linear(keras, hvd.DistributedOptimizer(sgd, backward_passes_per_step=2, **options))
        model.optimizer.build(model.trainable_variables)
        model.save(path)
        with zipfile.ZipFile(path) as saved:
            assert b"commlib" not in saved.read("config.json")
        assert type(keras.saving.load_model(path).optimizer) is type(sgd)
        assert change(hvd.load_model(path), rank, 2) == [expected] * 2


def test_passes_whose_update_fits_float16_do_not_overflow(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        for is_averaged, grad in [(False, 20000.0), (True, 40000.0)]:
            weight = keras.Variable(0.0)
            optimizer = hvd.DistributedOptimizer(
                keras.optimizers.SGD(1.0),
                compression=hvd.Compression.fp16,
                backward_passes_per_step=2,
                average_aggregated_gradients=is_averaged,
            )
            for _ in range(2):
                optimizer.apply([keras.ops.array(grad)], [weight])
            assert array(keras, weight) == -40000


@pytest.mark.parametrize("passes", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_adasum_combines_the_steps_of_the_ranks_own_optimizers(on_keras, passes):
    @on_keras
    def _(keras, hvd, rank):
        def adam(**more):
            return keras.optimizers.Adam(0.01, weight_decay=0.5, **more)

        def adasum(a, b):
            shared = (a * b).sum()
            return (1 - shared / 2 / (a * a).sum()) * a + (1 - shared / 2 / (b * b).sum()) * b

        # A plain optimizer takes this rank's step, and NumPy combines the two.
        alone = network(keras, 0, adam())
        for rows in np.split(np.arange(len(X))[rank::2], 2):
            starts = alone.get_weights()
            alone.train_on_batch(X[rows], Y[rows])
            own = [now - start for now, start in zip(alone.get_weights(), starts, strict=True)]
            steps = map(adasum, *hvd.allgather_object(own))
            alone.set_weights([start + step for start, step in zip(starts, steps, strict=True)])
        optimizer = hvd.DistributedOptimizer(
            adam(use_ema=True, ema_momentum=0.0),  # whose averages replace the weights at the end
            op=hvd.Adasum,
            backward_passes_per_step=passes,
            average_aggregated_gradients=True,
        )
        model, start = network(keras, 0, optimizer), hvd.callbacks.BroadcastGlobalVariablesCallback
        fit(model, start(0), rank=rank, batch=len(X) // 2 // passes)
        assert_same_weights(model, alone)
        assert_ranks_agree(hvd, model)


def test_an_optimizer_that_has_already_trained_can_be_distributed(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        model = linear(keras, keras.optimizers.SGD(1.0))
        assert change(model, 0, 1) == [1, 0]
        hvd.DistributedOptimizer(model.optimizer)
        assert change(model, rank, 1) == [0.5, 0.5]


def test_replicas_that_differ_raise_at_the_tenth_step(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        sgd = keras.optimizers.SGD(1.0 + rank)
        model = linear(keras, hvd.DistributedOptimizer(sgd, backward_passes_per_step=2))
        assert change(model, rank, 19) == [9 * (1 + rank)] * 2
        with pytest.raises(commlib.DivergenceError, match="kernel") as caught:
            change(model, rank, 1)
        assert (caught.value.tensor, caught.value.ranks) == (model.weights[0].path, [1])
        hvd.broadcast_variables([*model.weights, *model.optimizer.variables], 0)
        assert change(model, rank, 2) == [1, 1]
        assert_ranks_agree(hvd, model)


def test_the_root_alone_may_get_a_new_optimizer_before_a_broadcast(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        def new_optimizer():
            return hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))

        weight, optimizer = keras.Variable(0.0), new_optimizer()
        for step in range(12):
            optimizer.apply([keras.ops.array(2.0 * rank)], [weight])
            if step == 2:
                optimizer = optimizer if rank else new_optimizer()
                hvd.broadcast_variables([weight], 0)
        assert array(keras, weight) == -12


def test_the_first_batch_of_a_models_own_optimizers_is_not_compared(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        model, start = linear(keras, "sgd"), hvd.callbacks.BroadcastGlobalVariablesCallback(0)
        own = hvd.DistributedOptimizer(keras.optimizers.SGD())
        start.set_model(model)
        start.on_train_begin()
        weight = keras.Variable(float(rank))
        for _ in range(10):
            own.apply([keras.ops.array(1.0)], [weight])
        start.on_train_batch_end(0)
        for _ in range(9):
            own.apply([keras.ops.array(1.0)], [weight])
        with pytest.raises(commlib.DivergenceError):
            own.apply([keras.ops.array(1.0)], [weight])


@pytest.mark.thorough
def test_what_may_differ_is_not_compared(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        keras.utils.set_random_seed(rank)
        own, layers = keras.layers.Dense(3), keras.layers
        own.build((None, 3))
        # The last layers get their weights in the first batch, which is twelve steps.
        model = keras.Sequential([own, layers.BatchNormalization(), layers.Dense(3)])
        optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.SGD(), local_layers=own)
        model.compile(
            optimizer, "mse", steps_per_execution=12 if keras.backend.backend() != "torch" else 1
        )
        start = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=own.weights)
        x, y = np.random.default_rng(rank).normal(size=(2, 48, 3)).astype("float32")
        model.fit(x, y, 2, verbose=0, callbacks=[start])
        first, second = hvd.allgather_object([each.tobytes() for each in model.get_weights()])
        is_same = [a == b for a, b in zip(first, second, strict=True)]
        assert is_same == [False, False, True, True, False, False, True, True]


def test_a_broadcast_gives_variables_of_every_dtype_the_roots_bits(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        def values(rank, dtype):
            numbers = np.random.default_rng(rank).normal(size=50)
            return (numbers if "float" in dtype else numbers * 2**28).astype(dtype)

        dtypes = ["float16", "bfloat16", "float32", "int32", "uint8", "bool"]
        dtypes += ["float64", "int64"] * (keras.backend.backend() != "jax")
        variables = [keras.Variable(values(rank, d), dtype=d, trainable=False) for d in dtypes]
        hvd.broadcast_variables(variables, 1)
        for variable, dtype in zip(variables, dtypes, strict=True):
            assert array(keras, variable.value).tobytes() == values(1, dtype).tobytes(), dtype


def test_an_overflow_on_one_rank_skips_the_step_on_all(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        inner = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
        # As `compile` wraps it under mixed_float16.
        model = network(keras, 0, keras.optimizers.LossScaleOptimizer(inner, initial_scale=4.0))
        model.train_on_batch(X[:2], Y[:2] * (np.inf if rank else 1))
        assert array(keras, model.optimizer.dynamic_scale) == 2
        alone = network(keras, 0, keras.optimizers.SGD(0.1))
        assert_same_weights(model, alone)
        model.train_on_batch(X[rank::2], Y[rank::2])
        alone.train_on_batch(X, Y)
        assert_same_weights(model, alone)


def test_a_checkpoint_is_plain_keras_and_resumes_from_the_root_alone(on_keras, tmp_path):
    @on_keras
    def _(keras, hvd, rank):
        path = tmp_path / "model.keras"
        alone = network(keras, 0, keras.optimizers.Adam(0.01))
        fit(alone, epochs=2)
        model = network(keras, 0, hvd.DistributedOptimizer(keras.optimizers.Adam(0.01)))
        fit(model, rank=rank)
        if rank == 0:
            model.save(path)
            with zipfile.ZipFile(path) as saved:
                assert not any(b"commlib" in saved.read(name) for name in saved.namelist())
            plain = keras.saving.load_model(path)
            assert "apply" not in vars(plain.optimizer)
            assert array(keras, plain.optimizer.iterations) == 4
            model = hvd.load_model(path)
        else:
            model = network(keras, 1, hvd.DistributedOptimizer(keras.optimizers.Adam(0.5)))
        fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(0), rank=rank)
        assert_same_weights(model, alone, 1e-4)


def test_weights_that_the_first_batch_creates_are_broadcast(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        keras.utils.set_random_seed(rank)
        model = keras.Sequential([keras.layers.Dense(3)])
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, 0.9)), "mse")
        fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(1), rank=rank)
        assert_ranks_agree(hvd, model)


def test_local_layers_compression_and_process_sets(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        model = network(keras, 0, None)
        own, shared = model.layers
        optimizer = hvd.PartialDistributedOptimizer(
            keras.optimizers.SGD(1.0), compression=hvd.Compression.fp16, local_layers=own
        )
        grads = [keras.ops.full([n], 2.0 * (rank + 1) + 2.0**-12) for n in (4, 3)]
        optimizer.apply(grads, [own.bias, shared.bias])
        assert array(keras, own.bias).tolist() == [-(rank + 1 + 2.0**-13)] * 4
        assert array(keras, shared.bias).tolist() == [-3] * 3

        model.compile(keras.optimizers.SGD(), "mse")
        shared.bias.assign([rank] * 3)
        start = hvd.callbacks.BroadcastGlobalVariablesCallback(1, local_variables=[own.bias])
        start.set_model(model)
        start.on_train_begin()
        assert (round(array(keras, own.bias)[0]), array(keras, shared.bias)[0]) == (-rank - 1, 1)

        first = hvd.add_process_set([0])
        weight = keras.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), process_set=first)
        optimizer.apply([keras.ops.array(rank + 1.0)], [weight])
        assert array(keras, weight) == -(rank + 1)
        hvd.remove_process_set(first)


def test_lossy_compression(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        slope = np.random.default_rng(rank).standard_normal(20_000, np.float32)
        weight, bias = keras.Variable(np.zeros_like(slope)), keras.Variable([0.0])
        compression, reference = hvd.Compression.onebit(), hvd.Compression.onebit()
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), compression=compression)
        expected, comm = np.zeros_like(slope), hvd.global_process_set.negotiator().comm
        for _ in range(3):
            grads = [keras.ops.array(slope), keras.ops.array([2.0 * rank])]
            optimizer.apply(grads, [weight, bias])
            expected -= reference.allreduce(comm, slope)
        np.testing.assert_array_equal(array(keras, weight), expected)
        assert array(keras, bias).tolist() == [-3]
        rounded = hvd.allreduce([2.0**100, 1 + 2.0**-10], compression=hvd.Compression.bf16)
        assert array(keras, rounded).tolist() == [2.0**100, 1]

        model = network(keras, 0, None)
        compression = hvd.Compression.minmax(min_bytes=0)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), compression=compression)
        model.compile(optimizer, "mse")
        fit(model, rank=rank)
        assert_ranks_agree(hvd, model)
        assert sum(key.startswith("residual/") for key in compression.state_dict()) == 4


def test_16_bit_floats_keep_their_range_and_their_digits(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        for compression, dtype, value in [
            (hvd.Compression.fp16, "bfloat16", 2.0**100),
            (hvd.Compression.bf16, "float16", 1 + 2.0**-10),
        ]:
            x = keras.ops.cast(keras.ops.array(value), dtype)
            mean = hvd.allreduce(x, compression=compression)
            assert array(keras, keras.ops.cast(mean, "float32")) == value
            weight = keras.Variable(0.0, dtype=dtype)
            optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), compression=compression)
            optimizer.apply([x], [weight])
            assert array(keras, keras.ops.cast(weight, "float32")) == -value


def test_a_mismatch_names_the_weight(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD())
        model = network(keras, 0, optimizer, width=4 + rank)
        with pytest.raises(commlib.MismatchError, match=f"'{model.weights[0].path}'"):
            fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(0), rank=rank)
        # Compiled code raises its framework's own error.
        with pytest.raises(Exception, match=r"(?s)disagree on allreduce 'gradients'.*/kernel"):
            fit(model, rank=rank)


def test_warm_up_and_schedule_set_the_rate_and_correct_the_momentum(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        # The loss is the bias, so its gradient is always 1.
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(1.0, momentum=0.5), lambda _, y: keras.ops.mean(y))
        history = fit(
            model,
            hvd.callbacks.LearningRateWarmupCallback(0.8, warmup_epochs=2),
            hvd.callbacks.LearningRateScheduleCallback(0.8, 0.5, start_epoch=2, end_epoch=4),
            hvd.callbacks.LearningRateScheduleCallback(
                0.8, lambda epoch: 1 / epoch, 4, staircase=False
            ),
            batch=2 * BATCH,
            epochs=5,
        )
        rates = [0.5, 0.6, 0.7, 0.8, 0.8, 0.8, 0.4, 0.4, 0.2, 0.8 / 4.5]
        assert history["lr"] == pytest.approx(rates[1::2])
        # Corrected, it is the form of momentum that applies the rate last.
        bias = -sum(rate * (2 - 0.5**step) for step, rate in enumerate(rates))
        assert model.get_weights()[1] == pytest.approx([bias], rel=1e-5)


def test_values(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        for result, expected in [
            (hvd.allreduce(float(rank)), 0.5),
            (hvd.allreduce([rank + 1], op=hvd.Sum, prescale_factor=2), [6]),
            (hvd.allreduce(keras.ops.array(1 + 2.0**-12), compression=hvd.Compression.fp16), 1),
            (hvd.allgather(np.full(rank + 1, rank)), [0, 1, 1]),
            (hvd.broadcast(rank, 1, name="epoch"), 1),
            (hvd.reducescatter([2.0 * rank, 4.0 * rank]), [rank + 1]),
        ]:
            assert keras.ops.is_tensor(result)
            assert array(keras, result).tolist() == expected
        logs = {"b": rank, "a": np.array([rank, 2]), "note": str(rank)}
        hvd.callbacks.MetricAverageCallback().on_epoch_end(0, logs)
        assert (logs["b"], logs["a"].tolist(), logs["note"]) == (0.5, [0.5, 2], str(rank))


def test_bad_arguments(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        sgd, built = keras.optimizers.SGD, keras.optimizers.SGD()
        built.build([keras.Variable(0.0)])
        for message, optimizer, arguments in [
            ("must be an instance", "sgd", {}),
            ("Average, Sum or Adasum", sgd(), {"op": hvd.Max}),
            ("needs op=Average", sgd(), {"op": hvd.Sum, "gradient_predivide_factor": 2}),
            ("at least 1", sgd(), {"backward_passes_per_step": 0}),
            ("has not been built", built, {"backward_passes_per_step": 2}),
            (
                "the same number",
                sgd(gradient_accumulation_steps=3),
                {"backward_passes_per_step": 2},
            ),
        ]:
            with pytest.raises(ValueError, match=message):
                hvd.DistributedOptimizer(optimizer, **arguments)
        with pytest.raises(ValueError, match="have been built"):
            hvd.PartialDistributedOptimizer(sgd(), local_layers=[keras.layers.Dense(1)])
        warm_up = hvd.callbacks.LearningRateWarmupCallback(0.1)
        warm_up.set_params({"steps": None})
        with pytest.raises(ValueError, match="pass steps_per_epoch"):
            warm_up.on_train_begin()


def test_what_is_special_to_a_back_end(on_keras, backend):
    def tensorflow(keras, hvd, rank):
        """XLA is off unless it is asked for, and then it is an error."""
        import tensorflow as tf

        def sgd():
            return hvd.DistributedOptimizer(keras.optimizers.SGD())

        with pytest.MonkeyPatch.context() as patch:
            gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
            patch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
            ours, plain = network(keras, 0, sgd(), steps_per_execution=2), network(keras, 0, "sgd")
        assert (ours.jit_compile, plain.jit_compile) == (False, True)
        fit(ours, rank=rank)
        assert_ranks_agree(hvd, ours)
        with pytest.raises(tf.errors.FailedPreconditionError, match="disagree"):
            hvd.allreduce([1.0] * (1 + rank))
        with pytest.raises(ValueError, match="pass jit_compile=False"):
            fit(network(keras, 0, sgd(), jit_compile=True), rank=rank)

    def torch(keras, hvd, rank):
        """A weight may have a gradient on some ranks, or on none."""
        weights = [keras.Variable(1.0) for _ in range(3)]
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, weight_decay=0.5))
        one = keras.ops.ones(())
        with pytest.warns(UserWarning, match="Gradients do not exist"):
            optimizer.apply([one, one if rank else None, None], weights)
        assert [array(keras, weight) for weight in weights] == [-0.5, 0, 1]

    def jax(keras, hvd, rank):
        """The step stays compiled, and works uncompiled too."""
        compiled, eager = (
            network(keras, 0, hvd.DistributedOptimizer(keras.optimizers.SGD()), run_eagerly=each)
            for each in (False, True)
        )
        assert compiled.jit_compile
        for model in (compiled, eager):
            model.train_on_batch(X[rank::2], Y[rank::2])
        assert_same_weights(eager, compiled)
        assert_ranks_agree(hvd, eager)

    on_keras({"tensorflow": tensorflow, "torch": torch, "jax": jax}[backend])


def test_the_example_learns(on_keras):
    pytest.importorskip("sklearn", reason="the example's data comes with scikit-learn")

    @on_keras
    def accuracies(keras, hvd, rank):
        return runpy.run_path(str(EXAMPLE))["main"]()

    assert accuracies[0] == accuracies[1] > 0.93


def test_the_best_model_is_kept(on_keras, tmp_path):
    @on_keras
    def _(keras, hvd, rank):
        model, best = network(keras, 0, "sgd"), hvd.callbacks.BestModelCheckpoint("loss", 0, True)
        best.set_model(model)
        with pytest.raises(ValueError, match="no filepath"):
            best.on_train_begin()
        best.filepath = tmp_path / f"{rank}.weights.h5"
        best.on_train_begin()
        for epoch, loss in enumerate([2.0, 1.0, 3.0]):
            model.weights[-1].assign(np.full(3, loss, "float32"))
            best.on_epoch_end(epoch, {"loss": loss})
        model.load_weights(best.filepath)
        assert model.get_weights()[-1].tolist() == [1, 1, 1]


def test_what_all_adapters_do_alike(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        adapter_checks.check_push_pull(hvd, keras.ops.convert_to_tensor, keras.ops.convert_to_numpy)
        sgd = keras.optimizers.SGD()
        adapter_checks.check_predivide_factor(lambda **x: hvd.DistributedOptimizer(sgd, **x))


def test_a_moved_name_breaks_only_its_own_feature(on_keras):
    @on_keras
    def _(keras, hvd, rank):
        adapter_checks.import_compat_without_private_names("keras")
        sgd = keras.optimizers.SGD()
        del sgd._iterations
        with adapter_checks.raises_for_moved_name("keras", "SGD._iterations"):
            hvd.DistributedOptimizer(sgd)
        assert hvd.allreduce(1.0, op=hvd.Sum) == 2
