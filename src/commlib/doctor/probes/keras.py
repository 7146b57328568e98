"""Imports Keras on the back end that is set, and trains for one step through `commlib.keras`."""

import math
import os
from importlib import import_module
from typing import Any

from commlib.doctor import KERAS_BACKENDS
from commlib.doctor.facts import KerasFacts
from commlib.doctor.probes.child import ProbeError, step


def probe() -> KerasFacts:
    # Keras would train on a GPU, whose faults are the subject of other checks.
    os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    step("importing keras")
    try:
        keras = import_module("keras")
    except ModuleNotFoundError as error:
        if error.name not in (*KERAS_BACKENDS, "openvino"):
            raise
        return KerasFacts(version=None, backend=None, missing=error.name, problem=None)
    backend, problem = keras.backend.backend(), None
    if backend in KERAS_BACKENDS:
        step(f"training with commlib.keras on Keras's {backend} back end")
        try:
            _train(keras)
        except ImportError as error:
            # The adapters name the framework whose version they cannot use.
            if error.name not in ("keras", backend):
                raise
            problem = str(error)
    return KerasFacts(version=keras.__version__, backend=backend, missing=None, problem=problem)


def _train(keras: Any) -> None:
    import numpy as np

    import commlib.keras as hvd

    hvd.init()
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input([1]), layer])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.25)), "mse")
    model.train_on_batch(np.ones((1, 1), np.float32), np.zeros((1, 1), np.float32))
    # The loss is the square of the weight, whose gradient at 1 is 2.
    if not math.isclose(layer.get_weights()[0].item(), 1 - 0.25 * 2, rel_tol=1e-3):
        raise ProbeError("the result is wrong")
    hvd.shutdown()
