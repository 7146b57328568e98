"""Training a Keras model on a DataFrame. docs/ray-spark.md is the manual."""

from commlib.training.requirements import require

require("keras", "3.5", conda="commlib-keras", pip="keras")

# ruff: noqa: E402
from commlib.spark.keras.estimator import KerasEstimator, KerasModel

__all__ = ["KerasEstimator", "KerasModel"]
