"""A rank's call of `Model.fit`."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras
import numpy as np

import commlib.keras as hvd
from commlib.keras.step import innermost
from commlib.spark.common.archive import Parts
from commlib.spark.common.fitting import FitContext
from commlib.spark.common.plan import FitResult
from commlib.spark.keras import _compat, batches, packing

_WEIGHTS, _DETAILS = "state.weights.h5", "state.json"


def train(fit: FitContext) -> FitResult | None:
    plan, dataset, is_root = fit.plan, fit.dataset, fit.comm.rank == 0
    _choose_gpu(fit)
    keras.utils.set_random_seed(fit.seed(fit.first_epoch))
    objects = packing.unpack(plan.objects)
    model, sample = objects["model"], dataset.sample()
    # This also builds a model that has no weights yet.
    outputs = model(batches.inputs(model, sample.features, plan.feature_cols))
    outputs = keras.tree.map_structure(keras.ops.convert_to_numpy, outputs)
    sizes = fit.output_sizes(keras.tree.flatten(outputs))
    _compile(model, objects)

    def example(batch: Any) -> tuple[Any, ...]:
        return batches.example(model, batch, plan.feature_cols, outputs)

    with ExitStack() as stack:
        best = objects["checkpoint_callback"] if is_root else None
        if best is not None:
            name = "best.weights.h5" if best.save_weights_only else "best.keras"
            best.filepath = stack.enter_context(packing.as_file(name))
        if plan.resumed is not None:
            _restore(fit, plan.resumed.parts, model, best)
        _scale_rate(model.optimizer, fit.lr_change)

        training = batches.Batches(
            len(dataset.training_sizes),
            lambda: map(example, dataset.training_batches(averaging.epoch)),
        )
        averaging = _AverageLogs(fit, training)
        validation = None
        if dataset.validation_sizes:
            validation = batches.Batches(
                len(dataset.validation_sizes), lambda: map(example, dataset.validation_batches())
            )
        elif plan.validation:  # This rank has no rows of it, so its result will not count.
            validation = batches.Batches(1, lambda: iter([example(sample)]))
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), averaging]
        callbacks += [
            *(objects["callbacks"] or ()),
            *filter(None, [best]),
            _SaveCheckpoint(fit, best),
        ]
        if fit.first_epoch < plan.epochs:
            model.fit(
                training,
                validation_data=validation,
                initial_epoch=fit.first_epoch,
                epochs=plan.epochs,
                callbacks=callbacks,
                shuffle=False,
                # The progress bar would show rank 0's own means, and flood the driver.
                verbose=(0, 2, 1)[min(2, max(0, plan.verbose))] if is_root else 0,
            )
        if best is not None and os.path.exists(best.filepath):
            model.load_weights(best.filepath)
    if not is_root:
        return None
    _scale_rate(model.optimizer, 1 / fit.lr_scale)
    parts = packing.pack({"model": model, "custom_objects": objects["custom_objects"]})
    return FitResult(parts, fit.history, sizes)


class _AverageLogs(keras.callbacks.Callback):  # type: ignore[misc]
    """Averages the logs over the ranks, so that later callbacks decide the same on each."""

    def __init__(self, fit: FitContext, training: batches.Batches) -> None:
        super().__init__()
        self.epoch = fit.first_epoch
        self._fit, self._training = fit, training

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch = epoch
        self._training.rewind()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        values, dataset = _numbers(logs), self._fit.dataset
        of_validation = {name: values.pop(name) for name in list(values) if name.startswith("val_")}
        logs.update(self._fit.mean(values, sum(dataset.training_sizes)))
        if self._fit.plan.validation:
            logs.update(self._fit.mean(of_validation, sum(dataset.validation_sizes)))


class _SaveCheckpoint(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self, fit: FitContext, best: Any) -> None:
        super().__init__()
        self._fit, self._best = fit, best

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._fit.end_epoch(_numbers(logs), self._state)

    def _state(self) -> Parts:
        parts = {_WEIGHTS: packing.saved_bytes(self.model.save_weights, _WEIGHTS)}
        details = {"structure": _structure(self.model)}
        if self._best is not None and (file := Path(self._best.filepath)).exists():
            parts[file.name], details["best"] = file.read_bytes(), self._best.best
        return parts | {_DETAILS: json.dumps(details, default=float).encode()}


def _compile(model: Any, objects: dict[str, Any]) -> None:
    """The estimator's params override what the model was compiled with."""
    arguments = _compat.compile_arguments(model) if model.compiled else {}
    for name in "optimizer", "loss", "loss_weights", "metrics":
        if objects[name] is not None:
            arguments[name] = objects[name]
    compression = objects["gradient_compression"] or hvd.Compression.none
    optimizer = keras.optimizers.get(arguments.pop("optimizer"))
    model.compile(hvd.DistributedOptimizer(optimizer, compression=compression), **arguments)
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def _restore(fit: FitContext, parts: Parts, model: Any, best: Any) -> None:
    details = json.loads(parts[_DETAILS])
    try:
        # Keras would skip layers that the file has and the model lacks.
        if details["structure"] != _structure(model):
            raise ValueError(f"It has {details['structure']}.")
        with packing.as_file(_WEIGHTS, parts[_WEIGHTS]) as path:
            model.load_weights(path)
    except ValueError as error:
        raise fit.checkpoint_mismatch(error) from None
    if best is not None and (file := Path(best.filepath)).name in parts:
        file.write_bytes(parts[file.name])
        best.best = details["best"]


def _structure(model: Any) -> dict[str, Any]:
    shapes = [list(weight.shape) for weight in model.weights]
    return {"optimizer": type(innermost(model.optimizer)).__name__, "weights": shapes}


def _scale_rate(optimizer: Any, factor: float) -> None:
    inner = innermost(optimizer)
    # A schedule is left as it is.
    if factor != 1 and isinstance(_compat.raw_learning_rate(inner), keras.Variable):
        inner.learning_rate = inner.learning_rate * factor


def _numbers(logs: dict[str, Any]) -> dict[str, Any]:
    values = {name: np.asarray(keras.ops.convert_to_numpy(value)) for name, value in logs.items()}
    return {name: value.tolist() for name, value in values.items() if value.dtype.kind in "biuf"}


def _choose_gpu(fit: FitContext) -> None:
    backend = keras.backend.backend()
    if backend == "tensorflow":
        import tensorflow as tf

        gpus = tf.config.list_physical_devices("GPU")
        if (gpu := fit.gpu(len(gpus))) is not None:
            tf.config.set_visible_devices(gpus[gpu], "GPU")
    elif backend == "torch":
        import torch

        if torch.cuda.is_available() and (gpu := fit.gpu(torch.cuda.device_count())) is not None:
            torch.cuda.set_device(gpu)
    else:
        import jax

        # It would reserve most of every GPU that it sees.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
        if (gpu := fit.gpu(len(gpus))) is not None:
            jax.config.update("jax_default_device", gpus[gpu])
