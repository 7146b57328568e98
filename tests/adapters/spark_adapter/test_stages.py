"""The estimators and their models as stages of Spark ML, on real DataFrames."""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from pages import blocks, execute

from commlib.launch import RankError

pytest.importorskip("pyspark", "4.1")
torch = pytest.importorskip("torch")

# ruff: noqa: E402
import pyarrow as pa
from pyspark.ml import PipelineModel
from pyspark.ml.linalg import Vectors

from commlib.spark.common.checkpoints import CheckpointManager
from commlib.spark.torch import TorchEstimator, TorchModel

X = np.random.default_rng(0).normal(size=(40, 3))
Y = X @ [1.0, -2.0, 0.5]


@pytest.fixture
def frame(spark):
    rows = [(Vectors.dense(x), float(y)) for x, y in zip(X, Y, strict=True)]
    return spark.createDataFrame(rows, ["x", "y"])


def descended(steps, rate=0.1):
    """The weights after gradient descent on all rows, from zeros."""
    weights = np.zeros(3)
    for _ in range(steps):
        weights -= rate * 2 * X.T @ (X @ weights - Y) / len(X)
    return weights


USUAL = {"feature_cols": ["x"], "label_cols": ["y"], "num_proc": 2, "batch_size": 20, "verbose": 0}


def linear(**params):
    model = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    given = {"loss": torch.nn.MSELoss()} | USUAL | params
    return TorchEstimator(model=model, optimizer=optimizer, **given)


def predictions(model, frame):
    return [row.y__output for row in model.transform(frame).collect()]


@pytest.mark.spark
def test_the_example_learns_and_its_pipeline_loads_again(spark, tmp_path, capsys):
    pytest.importorskip("sklearn")
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/spark_digits.py"))
    model, test = example["main"](spark, str(tmp_path / "store"))
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 92
    history = model.stages[-1].getHistory()
    assert history[-1]["validation"]["loss"] < history[0]["validation"]["loss"]
    assert len(history) == 10

    model.save(str(tmp_path / "model"))
    again = PipelineModel.load(str(tmp_path / "model"))
    few = test.limit(5).cache()
    assert again.transform(few).collect() == model.transform(few).collect()
    assert again.stages[-1].getHistory() == history


@pytest.mark.spark
def test_a_fit_that_fails_is_resumed_from_its_store(frame, tmp_path):
    calls = []

    def failing_loss(output, label):
        calls.append(None)
        assert len(calls) <= 2, "out of luck"
        return torch.nn.functional.mse_loss(output, label)

    stored = {"store": f"memory://{tmp_path.name}", "run_id": "line", "epochs": 5}
    with pytest.raises(RankError, match="out of luck"):
        linear(loss=failing_loss, **stored).fit(frame)
    # With its rate of zero, only a checkpoint's optimizer can move the weights.
    estimator = linear(**stored)
    estimator.getOptimizer().param_groups[0]["lr"] = 0.0
    model = estimator.fit(frame)
    assert [each["epoch"] for each in model.getHistory()] == list(range(5))
    np.testing.assert_allclose(predictions(model, frame), X @ descended(5), atol=1e-5)


@pytest.mark.spark
def test_an_error_of_the_store_ends_the_fit(frame, tmp_path, nothing_left):
    full = mock.patch.object(CheckpointManager, "save", side_effect=OSError("the disk is full"))
    with nothing_left() as env, full, pytest.raises(OSError, match="the disk is full"):
        linear(store=tmp_path, backend_env=env).fit(frame)


@pytest.mark.spark
def test_transform_leaves_sparks_workers_as_they_were(spark, frame):
    def state(batches):
        list(batches)
        loaded = [name for name in ("torch", "keras") if name in sys.modules]
        variables = [name for name in os.environ if name.startswith(("CUDA_", "KERAS_"))]
        yield pa.record_batch({"left": [f"{loaded} {variables}"]})

    def states():
        found = spark.range(0, 6, 1, 6).mapInArrow(state, "left string").collect()
        return {row.left for row in found}

    before, network = states(), linear().getModel()
    torch.nn.init.ones_(network.weight)
    model = TorchModel(model=network, feature_columns=["x"], label_columns=["y"], output_sizes=[0])
    np.testing.assert_allclose(predictions(model, frame.coalesce(1)), X.sum(1), atol=1e-5)
    assert states() <= before | {"[] []"}


@pytest.mark.spark
@pytest.mark.parametrize(
    ("fail", "words"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(9), "ended with status 9")],
)
def test_a_model_that_fails_to_predict_says_why(frame, fail, words):
    class Failing(torch.nn.Module):
        def forward(self, x):
            return fail()

    model = TorchModel(model=Failing(), feature_columns=["x"], output_cols=["y2"], output_sizes=[0])
    with pytest.raises(Exception, match=words):
        model.transform(frame.coalesce(1)).collect()


@pytest.mark.spark
def test_a_run_resumes_on_other_partitions_but_not_on_other_rows(frame, tmp_path):
    stored = {"store": tmp_path, "run_id": "line", "validation": 0.3, "random_seed": 1}
    linear(epochs=1, **stored).fit(frame)
    with pytest.raises(ValueError, match=r"other rows: it was trained on 40 rows .* have 40 rows"):
        linear(epochs=2, **stored).fit(frame.withColumn("y", -frame.y))
    model = linear(epochs=2, **stored).setNumProc(1).fit(frame.repartition(5))
    assert len(model.getHistory()) == 2


@pytest.mark.spark
def test_no_row_comes_to_the_driver(frame):
    kind = type(frame)
    collect, fetched = kind.collect, []

    def spy(self):
        fetched.extend(collect(self))

    others = dict.fromkeys(["toPandas", "toArrow", "toLocalIterator", "take"])
    with mock.patch.multiple(kind, collect=spy, **others):
        weights = linear().fit(frame).getModel().weight
    assert not fetched
    np.testing.assert_allclose(weights.detach()[0], descended(1), atol=1e-6)


@pytest.mark.spark
def test_an_estimator_is_saved_and_loaded(frame, tmp_path):
    linear(epochs=3).save(str(tmp_path / "estimator"))
    model = TorchEstimator.load(str(tmp_path / "estimator")).fit(frame)
    np.testing.assert_allclose(predictions(model, frame), X @ descended(3), atol=1e-5)


@pytest.mark.spark
def test_keras(frame, tmp_path):
    keras = pytest.importorskip("keras")
    from commlib.spark.keras import KerasEstimator, KerasModel

    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    network = keras.Sequential([keras.Input([3]), layer])
    given = {"optimizer": keras.optimizers.SGD(0.05), "loss": "mse", "epochs": 3, **USUAL}
    KerasEstimator(model=network, **given).fit(frame).save(str(tmp_path / "model"))
    model = KerasModel.load(str(tmp_path / "model"))
    np.testing.assert_allclose(predictions(model, frame), X @ descended(3), atol=1e-5)


@pytest.mark.spark
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda frame: frame.drop("y"), "'y'"),
        (lambda frame: frame.withColumn("y", frame.y.cast("string")), "'y'"),
        (lambda frame: frame.limit(0), "no rows|0 rows"),
        (lambda frame: frame.limit(1), "1 rows to train on"),
    ],
)
def test_an_unusable_frame_is_refused_with_the_reason(frame, change, words):
    with pytest.raises(ValueError, match=words):
        linear().fit(change(frame))


@pytest.mark.spark
def test_the_manuals_examples(frame, tmp_path):
    function, estimator = blocks("ray-spark")[3:]
    assert execute(function)["results"] == [1, 1]
    # The example holds out a random tenth, which of 40 rows is sometimes none.
    frame = frame.crossJoin(frame.sparkSession.range(10))
    labelled = frame.select(frame.x.alias("pixels"), (frame.y > 0).cast("int").alias("label"))
    given = {"torch": torch, "network": torch.nn.Linear(3, 2), "frame": labelled}
    model = execute(estimator, **given, store=tmp_path, path=str(tmp_path / "model"))["model"]
    assert len(model.getHistory()) == 2
