"""Training a PyTorch module on a DataFrame. docs/ray-spark.md is the manual."""

from commlib.training.requirements import require

require("torch", "2.5", conda="commlib-pytorch", pip="torch")

# ruff: noqa: E402
from commlib.spark.torch.estimator import TorchEstimator, TorchModel

__all__ = ["TorchEstimator", "TorchModel"]
