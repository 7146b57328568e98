"""The two Spark ML stages for PyTorch."""

import inspect
from typing import Any

import torch

from commlib.spark.common import params
from commlib.spark.common.estimator import Estimator
from commlib.spark.common.model import Model
from commlib.spark.common.params import CheckedParam
from commlib.spark.common.plan import FitResult
from commlib.spark.torch import framework
from commlib.spark.torch.objective import Objective
from commlib.torch.wrappers import Wrapper

_module = params.instance_of(torch.nn.Module, "a torch.nn.Module")
_optimizer = params.instance_of(torch.optim.Optimizer, "a torch.optim.Optimizer")


class TorchModel(Model):
    """Adds a module's predictions to a DataFrame. `getModel` returns the module.

    Args:
        **params: Initial values of the params, which `explainParams()` lists.

    Raises:
        TypeError: There is no such param, or a value has the wrong type.
        ValueError: A value is out of range.
    """

    _framework = "torch"

    model = CheckedParam("the trained module", _module)
    optimizer = CheckedParam("its optimizer, as training left it", _optimizer)


class TorchEstimator(Estimator):
    """Trains a copy of `model` on a DataFrame with `num_proc` ranks, and returns a TorchModel.

    `fit` raises ValueError for params or rows that cannot be used, and otherwise as
    `commlib.spark.run` does.

    Args:
        **params: Initial values of the params, which `explainParams()` lists. `fit` needs `model`,
            `optimizer`, `feature_cols`, `label_cols`, and `loss` or `loss_constructors`.

    Raises:
        TypeError: There is no such param, or a value has the wrong type.
        ValueError: A value is out of range.
    """

    _framework = "torch"
    _objects = (
        "model", "optimizer", "loss", "loss_constructors", "loss_weights", "metrics",
        "gradient_compression", "train_minibatch_fn",
    )  # fmt: skip

    model = CheckedParam("the module to train, which is left as it is", _module)
    optimizer = CheckedParam("an optimizer of the module's parameters", _optimizer)
    loss_constructors = CheckedParam("functions that make the losses, in place of loss")
    train_minibatch_fn = CheckedParam("a function that returns the training step", params.function)

    def _check(self, values: dict[str, Any]) -> None:
        super()._check(values)
        if values["optimizer"] is None:
            raise ValueError("TorchEstimator needs optimizer")
        if isinstance(values["optimizer"], Wrapper):
            raise ValueError("give the estimator a plain optimizer, and not a DistributedOptimizer")
        if any(map(torch.nn.parameter.is_lazy, values["model"].parameters())):
            raise ValueError("the model has lazy parameters: call it once on a batch before fit")
        Objective.check(values, values["label_cols"])
        values["optimizer"] = _bound(values["optimizer"], values["model"])

    def _model(self, trained: FitResult, **params: Any) -> TorchModel:
        return TorchModel(history=trained.history, **framework.unpack(trained.objects), **params)


def _bound(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> torch.optim.Optimizer:
    """Return an optimizer of this model, since a param map may have swapped the model alone."""
    own = set(model.parameters())
    if any(parameter in own for group in optimizer.param_groups for parameter in group["params"]):
        return optimizer
    if len(optimizer.param_groups) > 1:
        raise ValueError("the optimizer has groups of another model's parameters: set both")
    accepted = inspect.signature(type(optimizer)).parameters
    group = optimizer.param_groups[0]
    settings = {name: group[name] for name in optimizer.defaults if name in accepted}
    return type(optimizer)(model.parameters(), **settings)
