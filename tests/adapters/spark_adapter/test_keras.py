"""KerasEstimator's training, on ranks that need no JVM."""

import numpy as np
import pytest

pytest.importorskip("pyspark", "4.1")
keras = pytest.importorskip("keras")

# ruff: noqa: E402
import pyarrow as pa

import commlib.keras as hvd
from commlib.spark.common import persistence
from commlib.spark.keras import KerasEstimator, KerasModel

GENERATOR = np.random.default_rng(0)
X, Y, W = GENERATOR.normal(size=(25, 3)), GENERATOR.normal(size=25), GENERATOR.random(25)
# One row of validation, so that a rank has none.
TABLE = pa.table({"x": X.tolist(), "y": Y, "w": W, "held_out": np.arange(25) == 24})
UNEVEN = [TABLE[:0], TABLE]


@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.spark) for name in ("torch", "tensorflow", "jax")]
)
def fit(request, fit_on_ranks):
    """The ranks' back end, which need not be the driver's."""
    pytest.importorskip(request.param)
    return lambda estimator: fit_on_ranks(estimator, UNEVEN, KERAS_BACKEND=request.param)


def linear(**params):
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    usual = {"model": keras.Sequential([keras.Input([3]), layer]), "loss": "mse", "verbose": 0}
    usual |= {"optimizer": keras.optimizers.SGD(0.05), "validation": "held_out"}
    return KerasEstimator(feature_cols=["x"], label_cols=["y"], **usual | params)


def descend(epochs, rate=0.1, factors=1):
    """Return the weights before each epoch, and after the last."""
    weights = [np.zeros(3)]
    for _ in range(epochs):
        errors = factors * (X @ weights[-1] - Y)
        weights.append(weights[-1] - rate * 2 * X[:24].T @ errors[:24] / 24)
    return weights


def kernel(model):
    return model.getModel().get_weights()[0][:, 0]


def test_training_is_gradient_descent_on_all_rows(fit):
    estimator = linear(epochs=3, metrics=["mae"], sample_weight_col="w")
    model, weights = fit(estimator), descend(3, factors=W)
    errors = np.array([X @ each - Y for each in weights])
    assert model.getHistory() == {
        "loss": pytest.approx((W * errors**2)[:-1, :24].mean(1), 1e-4),
        "mae": pytest.approx(abs(errors)[:-1, :24].mean(1), 1e-4),
        "val_loss": pytest.approx((W * errors**2)[1:, 24], 1e-4),
        "val_mae": pytest.approx(abs(errors)[1:, 24], 1e-4),
    }
    assert kernel(model) == pytest.approx(weights[-1], 1e-4)
    assert float(model.getModel().optimizer.learning_rate.numpy()) == pytest.approx(0.05)
    assert not kernel(estimator).any()
    assert not estimator.getModel().compiled


def test_a_resumed_run_keeps_its_optimizer_its_order_and_its_best(fit, tmp_path):
    def adam(**params):
        best = hvd.callbacks.BestModelCheckpoint(monitor="loss", mode="max")
        params.setdefault("checkpoint_callback", best)
        return linear(optimizer=keras.optimizers.Adam(0.01), batch_size=5, random_seed=3, **params)

    whole = fit(adam(epochs=4))
    first = fit(adam(epochs=1, store=tmp_path, run_id="a"))
    resumed = fit(adam(epochs=4, store=tmp_path, run_id="a"))
    assert resumed.getHistory() == whole.getHistory()
    assert np.argmax(whole.getHistory()["loss"]) == 0
    assert kernel(resumed).tolist() == kernel(whole).tolist() == kernel(first).tolist()
    last = fit(adam(epochs=4, store=tmp_path, run_id="a", checkpoint_callback=None))
    assert int(last.getModel().optimizer.iterations.numpy()) == 12
    with pytest.raises(ValueError, match="'a' is of another model or optimizer"):
        fit(linear(epochs=5, store=tmp_path, run_id="a"))


def test_a_compiled_model_with_the_users_own_classes_and_no_weights_yet(fit):
    class Halve(keras.Layer):
        def call(self, x):
            return x / 2

    def squares(y, prediction):
        return keras.ops.square(y - prediction)

    class Stop(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.stop_training = epoch == 1

    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    network = keras.Sequential([Halve(), layer])
    network.compile(keras.optimizers.SGD(0.2), squares, metrics=[keras.metrics.MeanAbsoluteError()])
    model = fit(linear(model=network, optimizer=None, loss=None, epochs=9, callbacks=[Stop()]))
    assert len(model.getHistory()["val_mean_absolute_error"]) == 2
    data = persistence.to_bytes(model)
    assert not any(b"commlib" in part for part in persistence.FORMAT.read(data, "it")[1].values())
    loaded = persistence.from_bytes(KerasModel, data, "it").getModel()
    assert loaded.predict_on_batch(X)[:, 0] == pytest.approx(X @ descend(2)[-1], 1e-4)


def test_inputs_and_outputs_by_name(fit):
    inputs = {"b": keras.Input([3, 1], name="b"), "a": keras.Input([1], name="a")}
    joined = keras.layers.Concatenate()([keras.layers.Flatten()(inputs["b"]), inputs["a"]])
    heads = {name: keras.layers.Dense(1, name=name)(joined) for name in ("p", "q")}
    network = keras.Model(inputs, heads)
    estimator = linear(model=network, loss={"p": "mse", "q": keras.losses.MeanAbsoluteError()})
    history = fit(estimator.setFeatureCols(["w", "x"]).setLabelCols(["y", "w"])).getHistory()
    p, q = (
        np.c_[X, W] @ k[:, 0] + b for k, b in (network.get_layer(n).get_weights() for n in "pq")
    )
    assert history["loss"] == pytest.approx([np.mean(((p - Y) ** 2 + abs(q - W))[:24])], 1e-4)


def test_a_column_of_the_wrong_size_is_named(fit):
    with pytest.raises(ValueError, match=r"'w' has 1 values in each row.*\[3\]"):
        fit(linear().setFeatureCols(["w"]))


def test_what_is_missing_is_named_before_anything_starts():
    with pytest.raises(ValueError, match="needs loss, or else a compiled model"):
        linear(loss=None).fit(None)
    with pytest.raises(ValueError, match="the model has 1 inputs"):
        linear().setFeatureCols(["x", "w"]).fit(None)


def test_a_saved_optimizer_holds_no_bytecode():
    data = persistence.to_bytes(linear())
    assert b"keras_saveable.py" not in data  # Each code object names its file.
    optimizer = persistence.from_bytes(KerasEstimator, data, "it").getOptimizer()
    assert float(optimizer.learning_rate) == pytest.approx(0.05)
