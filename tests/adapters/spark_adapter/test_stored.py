"""Stages and checkpoints that an earlier release wrote."""

import importlib
import shutil

import numpy as np
import pytest
from stored.write import FOLDER, X, Y

pytest.importorskip("pyspark", "4.1")

import pyarrow as pa
from pyspark.ml.util import DefaultParamsReader

from commlib.spark.common import persistence
from commlib.spark.common.checkpoints import Checkpoint

STORED = FOLDER / "spark"
TABLE = pa.table({"x": X.tolist(), "y": Y})


def descended(epochs):
    """The weights after SGD on all rows from zeros, at two ranks' rate and a momentum of 0.5."""
    weights = velocity = np.zeros(3)
    for _ in range(epochs):
        velocity = 0.5 * velocity + 2 * X.T @ (X @ weights - Y) / len(X)
        weights = weights - 0.1 * velocity
    return weights


def stage_class(framework, kind):
    pytest.importorskip(framework)
    return getattr(importlib.import_module(f"commlib.spark.{framework}"), framework.title() + kind)


def weights_of(stage, framework):
    model = stage.getModel()
    return model.weight.detach()[0] if framework == "torch" else model.get_weights()[0][:, 0]


@pytest.mark.parametrize("framework", ["torch", "keras"])
def test_saved_stages_load(spark, framework):
    stages = []
    for kind in "Estimator", "Model":
        expected, path = stage_class(framework, kind), str(STORED / f"{framework}-{kind.lower()}")
        # As a pipeline does, by the class that the metadata names.
        stages.append(DefaultParamsReader.loadParamsInstance(path, spark))
        assert type(stages[-1]) is expected
    estimator, model = stages
    fp16 = importlib.import_module(f"commlib.{framework}").Compression.fp16
    assert estimator.getGradientCompression() is fp16
    assert (estimator.getEpochs(), estimator.getNumProc(), estimator.getRandomSeed()) == (2, 2, 7)
    np.testing.assert_array_equal(weights_of(estimator, framework), [0, 0, 0])
    assert (model.getRunId(), model.getOutputCols()) == ("line", ["y__output"])
    np.testing.assert_allclose(weights_of(model, framework), descended(2), atol=1e-3)


@pytest.mark.parametrize("framework", ["torch", pytest.param("keras", marks=pytest.mark.spark)])
def test_a_saved_estimator_resumes_from_a_checkpoint(fit_on_ranks, tmp_path, framework):
    data = (STORED / f"{framework}-estimator/stage.zip").read_bytes()
    estimator = persistence.from_bytes(stage_class(framework, "Estimator"), data, "the file")
    folder = tmp_path / "runs/line/checkpoints"
    folder.mkdir(parents=True)
    shutil.copy(STORED / f"{framework}-epoch-000002.zip", folder / "epoch-000002.zip")
    # With a rate of zero, only the checkpoint's optimizer can move the weights.
    if framework == "torch":
        estimator.getOptimizer().param_groups[0]["lr"] = 0.0
    else:
        estimator.getModel().optimizer.learning_rate = 0.0
    estimator.setParams(store=tmp_path, run_id="line", epochs=4)
    with pytest.warns(UserWarning, match="no record of its rows"):
        model = fit_on_ranks(estimator, [TABLE[:4], TABLE[4:]])
    np.testing.assert_allclose(weights_of(model, framework), descended(4), atol=2e-3)


def test_the_oldest_files_open_whole():
    data = (STORED / "torch-model-1.zip").read_bytes()
    model = persistence.from_bytes(stage_class("torch", "Model"), data, "the file")
    assert model.getModel().weight.tolist() == [[1.0, -2.0, 0.5]]
    assert (model.getFeatureColumns(), model.getOutputCols()) == (["x"], ["y__output"])
    assert model.getHistory() == [{"epoch": 0, "train": {"loss": 0.25}}]

    checkpoint = Checkpoint.from_bytes((STORED / "checkpoint-1.zip").read_bytes(), "the file")
    assert checkpoint == Checkpoint(
        "torch", 1, 7, 2.0, model.getHistory(), {"state.pt": b"tensors"}
    )
