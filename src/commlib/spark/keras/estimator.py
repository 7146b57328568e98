"""The two Spark ML stages for Keras."""

from typing import Any

import keras

from commlib.spark.common import params
from commlib.spark.common.estimator import Estimator
from commlib.spark.common.model import Model
from commlib.spark.common.params import CheckedParam
from commlib.spark.common.plan import FitResult
from commlib.spark.keras import framework

_model = params.instance_of(keras.Model, "a keras.Model")
_optimizer = params.instance_of(str | keras.optimizers.Optimizer, "a Keras optimizer or its name")
_checkpoint = params.instance_of(keras.callbacks.ModelCheckpoint, "a BestModelCheckpoint")
_CUSTOM = "the classes and functions that Keras needs to load the model, by name"


class KerasModel(Model):
    """Adds a Keras model's predictions to a DataFrame. `getModel` returns that model.

    Args:
        **params: Initial values of the params, which `explainParams()` lists.

    Raises:
        TypeError: There is no such param, or a value has the wrong type.
        ValueError: A value is out of range.
    """

    _framework = "keras"

    model = CheckedParam("the trained model", _model)
    custom_objects = CheckedParam(_CUSTOM, params.mapping)


class KerasEstimator(Estimator):
    """Trains a copy of `model` on a DataFrame with `num_proc` ranks, and returns a KerasModel.

    `fit` raises ValueError for params or rows that cannot be used, and otherwise as
    `commlib.spark.run` does.

    Args:
        **params: Initial values of the params, which `explainParams()` lists. `fit` needs `model`,
            `feature_cols` and `label_cols`, and `optimizer` and `loss` unless it is compiled.

    Raises:
        TypeError: There is no such param, or a value has the wrong type.
        ValueError: A value is out of range.
    """

    _framework = "keras"
    _objects = (
        "model", "custom_objects", "optimizer", "loss", "loss_weights", "metrics",
        "gradient_compression", "callbacks", "checkpoint_callback",
    )  # fmt: skip

    model = CheckedParam("the model to train, which is left as it is", _model)
    optimizer = CheckedParam("the optimizer, by default that of a compiled model", _optimizer)
    custom_objects = CheckedParam(_CUSTOM, params.mapping)
    callbacks = CheckedParam(
        "Keras callbacks, for every rank", params.instance_of(list | tuple, "a list")
    )
    checkpoint_callback = CheckedParam("the callback that picks the epoch to return", _checkpoint)

    def _check(self, values: dict[str, Any]) -> None:
        super()._check(values)
        model = values["model"]
        if not model.compiled:
            for name in "optimizer", "loss":
                if values[name] is None:
                    raise ValueError(f"KerasEstimator needs {name}, or else a compiled model")
        for name, side in ("feature_cols", "inputs"), ("label_cols", "outputs"):
            tensors = getattr(model, side, None)
            if tensors and len(tensors) != len(values[name]):
                raise ValueError(
                    f"the model has {len(tensors)} {side}, but {name} is {values[name]}"
                )

    def _model(self, trained: FitResult, **params: Any) -> KerasModel:
        history: dict[str, list[Any]] = {}
        for record in trained.history:
            for name, value in record.items():
                history.setdefault(name, []).append(value)
        return KerasModel(history=history, **framework.unpack(trained.objects), **params)
