"""A batch's arrays as a Keras model takes them."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from commlib.spark.common import arrays
from commlib.spark.common.archive import Parts
from commlib.spark.common.arrays import Array
from commlib.spark.common.dataset import Batch
from commlib.spark.common.errors import InputError
from commlib.spark.common.frameworks import Predict
from commlib.spark.keras import _compat
from commlib.spark.keras.packing import unpack


class Batches(keras.utils.PyDataset):  # type: ignore[misc]
    """Keras reads a few from the start to learn their types, and then all of them in order."""

    def __init__(self, count: int, start: Callable[[], Iterator[Any]]) -> None:
        super().__init__()
        self._count, self._start = count, start
        self._rest: Iterator[Any] = iter(())
        self._next: int | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        with self._lock:
            if index != self._next:
                self._rest = itertools.islice(self._start(), index, None)
            self._next = index + 1
            return next(self._rest)

    def rewind(self) -> None:
        with self._lock:
            self._next = None


def inputs(model: Any, features: list[Array], names: Sequence[str] = ()) -> Any:
    declared = getattr(model, "inputs", None) or [None] * len(features)
    if len(declared) != len(features):
        raise InputError(f"the model has {len(declared)} inputs, but {len(features)} columns")
    listed = []
    for index, (array, tensor) in enumerate(zip(features, declared, strict=True)):
        if tensor is None:
            listed.append(_narrow(array[:, None] if array.ndim == 1 else array))
            continue
        shape = [-1 if size is None else size for size in tensor.shape]
        if shape.count(-1) <= 2 and array.shape[1:] != tuple(shape[1:]):
            name = names[index] if names else tensor.name
            array = arrays.reshaped(array, [-1, *shape[1:]], name)
        listed.append(array.astype(tensor.dtype))
    return _structured(_compat.input_structure(model), listed)


def example(model: Any, batch: Batch, names: Sequence[str], outputs: Any) -> tuple[Any, ...]:
    """`outputs` are the model's for some batch, whose structure and shapes the labels follow."""
    labels = []
    for label, output in zip(batch.labels, keras.tree.flatten(outputs), strict=True):
        fits = label[0].size == output[0].size
        labels.append(_narrow(label.reshape(len(label), *output.shape[1:]) if fits else label))
    pair = inputs(model, batch.features, names), _structured(outputs, labels)
    if batch.weights is None:
        return pair
    weights = batch.weights.astype(keras.config.floatx())
    return *pair, _structured(outputs, [weights] * len(labels))


def predictor(parts: Parts) -> Predict:
    model = unpack(parts, compile=False)["model"]
    return lambda features: keras.tree.flatten(model.predict_on_batch(inputs(model, features)))


def _narrow(array: Array) -> Array:
    return array if array.dtype.kind in "iu" else array.astype(keras.config.floatx())


def _structured(like: Any, listed: list[Array]) -> Any:
    if isinstance(like, dict):
        return keras.tree.pack_sequence_as(like, listed)
    return np.asarray(listed[0]) if len(listed) == 1 else tuple(listed)
