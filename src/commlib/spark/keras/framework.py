"""Keras's part in the estimators: see `commlib.spark.common.frameworks`."""

import keras

from commlib.keras import Compression
from commlib.spark.keras.batches import predictor
from commlib.spark.keras.packing import pack, unpack
from commlib.spark.keras.training import train

__all__ = ["Compression", "pack", "predictor", "train", "unpack", "variables"]


def variables() -> dict[str, str]:
    return {"KERAS_BACKEND": keras.backend.backend()}
