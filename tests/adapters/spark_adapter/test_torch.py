"""TorchEstimator's training and params, on ranks that need no JVM."""

import copy

import numpy as np
import pytest

pytest.importorskip("pyspark", "4.1")
torch = pytest.importorskip("torch")

# ruff: noqa: E402
import pyarrow as pa

import commlib.torch as hvd
from commlib.spark.common import checkpoints, persistence
from commlib.spark.torch import TorchEstimator, TorchModel

GENERATOR = np.random.default_rng(0)
X, Y, W = GENERATOR.normal(size=(30, 3)), GENERATOR.normal(size=30), GENERATOR.random(30)
HELD_OUT = np.arange(30) >= 24
TABLE = pa.table({"x": X.tolist(), "y": Y, "w": W, "class": (Y > 0) * 1.0, "held_out": HELD_OUT})
UNEVEN = [TABLE[:3], TABLE[3:]]


def linear(**params):
    model = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    usual = {"optimizer": torch.optim.SGD(model.parameters(), 0.05), "loss": torch.nn.MSELoss()}
    usual |= {"feature_cols": ["x"], "label_cols": ["y"], "validation": "held_out"}
    return TorchEstimator(model=model, **usual | params)


def classifier(norm=torch.nn.BatchNorm1d, **params):
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 8), norm(8), torch.nn.Dropout(), torch.nn.Linear(8, 2)
    model = torch.nn.Sequential(*layers)
    return TorchEstimator(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), np.float64(0.01)),
        loss=torch.nn.CrossEntropyLoss(),
        feature_cols=["x"],
        label_cols=["class"],
        batch_size=7,
        **params,
    )


@pytest.mark.parametrize(("scale_lr", "weighted"), [(True, False), (False, True)])
def test_training_is_gradient_descent_on_all_rows(fit_on_ranks, scale_lr, weighted):
    estimator = linear(epochs=4, val_batch_size=2, scale_lr=scale_lr)
    estimator.setSampleWeightCol("w" if weighted else None)
    estimator.setMetrics([lambda output, label: (output - label).abs().mean()])
    model = fit_on_ranks(estimator, UNEVEN)

    weight, factors = np.zeros(3), W if weighted else np.ones(30)
    for epoch, record in enumerate(model.getHistory()):
        errors = (X @ weight - Y)[:24]
        assert record["train"]["loss"] == pytest.approx(np.mean(factors[:24] * errors**2), 1e-5)
        weight -= (0.1 if scale_lr else 0.05) * 2 * X[:24].T @ (factors[:24] * errors) / 24
        errors = (X @ weight - Y)[24:]
        assert record["validation"] == {
            "loss": pytest.approx(np.mean(factors[24:] * errors**2), 1e-5),
            "all_metrics": [{"group_0_y": pytest.approx(np.abs(errors).mean(), 1e-5)}],
        }
        assert record["epoch"] == epoch
    assert len(model.getHistory()) == 4
    assert model.getModel().weight[0].tolist() == pytest.approx(weight, 1e-4)
    assert model.getOptimizer().param_groups[0]["params"][0] is model.getModel().weight
    assert model.getOptimizer().param_groups[0]["lr"] == 0.05
    assert not estimator.getModel().weight.any()


def test_a_resumed_run_is_bitwise_equal_to_an_uninterrupted_one(fit_on_ranks, tmp_path):
    whole = fit_on_ranks(classifier(epochs=4, random_seed=3), UNEVEN)
    fit_on_ranks(classifier(epochs=3, random_seed=3, store=tmp_path, run_id="a"), UNEVEN)
    last = tmp_path / "runs/a/checkpoints/epoch-000003.zip"
    last.write_bytes(last.read_bytes()[:1000])
    with pytest.warns(UserWarning, match="trained again"):
        resumed = fit_on_ranks(classifier(epochs=4, store=tmp_path, run_id="a"), UNEVEN)
    finished = fit_on_ranks(classifier(epochs=4, store=tmp_path, run_id="a"), UNEVEN)
    for model in resumed, finished:
        assert model.getHistory() == whole.getHistory()
        ours, theirs = (each.getModel().state_dict() for each in (model, whole))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)

    with pytest.raises(ValueError, match="has had 4 epochs already"):
        fit_on_ranks(classifier(epochs=2, store=tmp_path, run_id="a"), UNEVEN)
    with pytest.raises(ValueError, match="'a' is of another model"):
        fit_on_ranks(linear(epochs=5, store=tmp_path, run_id="a"), UNEVEN)


def test_a_checkpoint_keeps_the_dtype_of_the_optimizers_state():
    from commlib.spark.torch import training

    def start():
        model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float16)
        return model, torch.optim.SGD(model.parameters(), 0.1)

    (model, optimizer), (resumed, its_optimizer) = start(), start()
    optimizer.state[model.weight]["master"] = torch.tensor([1.0001])
    training._move(model, optimizer, torch.device("cpu"))
    training._restore(None, training._state(model, optimizer), resumed, its_optimizer)
    master = its_optimizer.state[resumed.weight]["master"]
    torch.testing.assert_close(master, torch.tensor([1.0001]), rtol=0, atol=0)


def test_a_run_resumes_only_on_its_own_rows(fit_on_ranks, tmp_path):
    def fit(epochs, table):
        return fit_on_ranks(
            linear(epochs=epochs, store=tmp_path, run_id="a"), [table[:9], table[9:]]
        )

    def changed(name, values):
        return TABLE.set_column(TABLE.column_names.index(name), name, pa.array(values))

    fit(1, TABLE)
    for other in TABLE[1:], changed("y", Y[::-1]), changed("held_out", HELD_OUT[::-1]):
        with pytest.raises(ValueError, match="of other rows: it was trained on 30 rows"):
            fit(2, other)
    # The order of the rows, and a column that the model does not see, make no difference.
    assert len(fit(2, changed("w", -W).take(np.arange(30)[::-1])).getHistory()) == 2


def test_a_checkpoint_without_its_rows_resumes_and_gains_them(fit_on_ranks, tmp_path):
    stored = {"store": tmp_path, "run_id": "a", "random_seed": 3}
    fit_on_ranks(linear(epochs=1, **stored), UNEVEN)
    path = tmp_path / "runs/a/checkpoints/epoch-000001.zip"
    manifest, parts = checkpoints.FORMAT.read(path.read_bytes(), "it")
    del manifest["rows"]
    path.write_bytes(checkpoints.FORMAT.write(manifest, parts))
    with pytest.warns(UserWarning, match="no record of its rows"):
        resumed = fit_on_ranks(linear(epochs=2, **stored), UNEVEN)
    whole = fit_on_ranks(linear(epochs=2, random_seed=3), UNEVEN)
    assert resumed.getHistory() == whole.getHistory()
    with pytest.raises(ValueError, match="other rows"):
        fit_on_ranks(linear(epochs=3, **stored), [TABLE[:3], TABLE[4:]])


def test_several_inputs_and_outputs_with_a_step_of_the_users(fit_on_ranks):
    class Heads(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = torch.nn.Buffer(torch.zeros(()))
            self.layer = torch.nn.Linear(4, 3)

        def forward(self, x, w):
            return self.layer(torch.cat([x[:, :, 0], w], 1)).split([1, 2], 1)

    def step(model, optimizer, transform_outputs, loss_fn, inputs, labels, sample_weights):
        model.steps += 1
        outputs, labels = transform_outputs(model(*inputs), labels)
        return outputs, loss_fn(outputs, labels, sample_weights)

    network = Heads()
    estimator = TorchEstimator(
        model=network,
        optimizer=torch.optim.SGD(network.parameters(), 0.1),
        loss_constructors=[torch.nn.L1Loss, torch.nn.CrossEntropyLoss],
        loss_weights=[1, 10],
        feature_cols=["x", "w"],
        input_shapes=[[-1, 3, 1], [-1, 1]],
        label_cols=["y", "class"],
        batch_size=5,
        train_minibatch_fn=lambda: step,
    )
    model = fit_on_ranks(estimator, UNEVEN)
    weight, bias = (each.detach().numpy() for each in network.layer.parameters())
    outputs = np.c_[X, W] @ weight.T + bias
    entropy = np.logaddexp(*outputs[:, 1:].T) - outputs[range(30), 1 + (Y > 0)]
    expected = np.abs(outputs[:, 0] - Y).mean() + 10 * entropy.mean()
    assert model.getHistory()[0]["train"]["loss"] == pytest.approx(expected, 1e-5)
    assert (model.getModel().steps, model.getOutputSizes()) == (3, [1, 2])


def test_synchronized_normalization_is_saved_as_pytorchs_own(fit_on_ranks):
    estimator = classifier(hvd.SyncBatchNorm, gradient_compression=hvd.Compression.fp16)
    data = persistence.to_bytes(estimator.setBatchSize(15))
    assert b"commlib" not in persistence.FORMAT.read(data, "it")[1]["objects.pt"]
    loaded = persistence.from_bytes(TorchEstimator, data, "it")
    assert loaded.getGradientCompression() is hvd.Compression.fp16
    norm = fit_on_ranks(loaded, UNEVEN).getModel()[1]
    assert type(norm) is torch.nn.SyncBatchNorm
    mean = estimator.getModel()[0](torch.tensor(X).float()).mean(0)
    assert norm.running_mean.tolist() == pytest.approx((0.1 * mean).tolist(), abs=1e-6)


def test_a_param_map_may_swap_the_model_alone(fit_on_ranks):
    estimator = linear()
    other = copy.deepcopy(estimator.getModel())
    model = fit_on_ranks(estimator.copy({estimator.model: other}), UNEVEN)
    assert model.getModel().weight[0].tolist() == pytest.approx(0.2 * X[:24].T @ Y[:24] / 24, 1e-4)


def test_a_param_map_that_makes_another_model_has_a_run_of_its_own():
    estimator = linear(run_id="a")
    assert estimator.copy({estimator.epochs: 9}).getRunId() == "a"
    assert estimator.copy({linear().epochs: 9}).getRunId().startswith("a-")  # another stage's
    assert estimator.copy({estimator.batch_size: 9, estimator.run_id: "b"}).getRunId() == "b"
    first, second = (estimator.copy({estimator.batch_size: 9}).getRunId() for _ in range(2))
    assert first.startswith("a-")
    assert len({first, second, estimator.getRunId()}) == 3


@pytest.mark.parametrize(
    ("params", "kind", "words"),
    [
        ({"epoch": 1}, TypeError, "no param 'epoch'"),
        ({"epochs": 0}, ValueError, "epochs must be at least 1"),
        ({"batch_size": 1.5}, TypeError, "batch_size must be an integer"),
        ({"validation": 1.0}, ValueError, "validation must be at least 0 and below 1"),
        ({"feature_cols": []}, TypeError, "names of columns"),
        ({"label_cols": None}, ValueError, "needs label_cols"),
        ({"input_shapes": [-1, 3]}, TypeError, "a shape for each column"),
        ({"input_shapes": [[3], [3]]}, ValueError, "each of the 1 feature_cols"),
        ({"optimizer": "adam"}, TypeError, "torch.optim.Optimizer"),
        ({"loss": None}, ValueError, "either loss or loss_constructors"),
        ({"loss": "mse"}, TypeError, "loss must hold functions"),
        ({"loss_weights": [1, 2]}, ValueError, "loss_weights has 2 entries"),
    ],
)
def test_bad_params_are_named_before_anything_starts(params, kind, words):
    with pytest.raises(kind, match=words):
        linear(**params).fit(None)


def test_saving_leaves_out_secrets_and_refuses_commlibs_own_objects(tmp_path):
    estimator = linear(store="memory://me:hunter2@host/a", backend_env={"KEY": "hunter2"})
    with pytest.warns(UserWarning, match="backend_env and store may hold secrets"):
        assert b"hunter2" not in persistence.to_bytes(estimator)
    with pytest.raises(TypeError, match="is part of commlib"):
        persistence.to_bytes(linear(gradient_compression=hvd.Compression.onebit()))
    with pytest.raises(ValueError, match=r"holds a commlib\.spark\.torch\.TorchEstimator"):
        persistence.from_bytes(TorchModel, persistence.to_bytes(linear(store=tmp_path)), "it")
