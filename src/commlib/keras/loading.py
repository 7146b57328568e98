"""Loading a saved model, to go on training it on several ranks."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import keras

from commlib.keras import _compat, saved_arguments
from commlib.keras.compression import Compression
from commlib.keras.optimizer import DistributedOptimizer
from commlib.keras.step import innermost


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Load a model as Keras does, and distribute its optimizer, which keeps its saved state.

    Args:
        filepath: The saved model.
        custom_optimizers: Optimizer classes that Keras does not know.
        custom_objects: Other classes and functions that it does not know, by name.
        compression: Goes to `DistributedOptimizer`.
        legacy_opts: Must be False, since Keras 3 has no legacy optimizers.

    Returns:
        The model.

    Raises:
        ValueError: `legacy_opts` is true, or Keras cannot load the file.
    """
    if legacy_opts:
        raise ValueError("legacy_opts cannot be used, because Keras 3 has no legacy optimizers")
    known = {each.__name__: each for each in custom_optimizers or ()} | dict(custom_objects or {})
    model = keras.saving.load_model(filepath, custom_objects=known)
    if keras.backend.backend() == "tensorflow":
        from commlib.tensorflow.batch_norm import synchronize

        model.jit_compile = False  # the file holds what "auto" came to where it was saved
        for layer in _compat.all_layers(model):
            if isinstance(layer, keras.layers.BatchNormalization) and layer.synchronized:
                synchronize(layer)
    if getattr(model, "optimizer", None) is not None:
        op = saved_arguments.read(innermost(model.optimizer)).op
        DistributedOptimizer(model.optimizer, compression=compression, op=op)
    return model
