"""Keeping the best model."""

import os
from typing import Any

import keras


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """A `ModelCheckpoint` with `save_best_only`, whose `filepath` may be set after it is made.

    Args:
        monitor: The metric to compare.
        verbose: 1 prints a message for each checkpoint.
        save_weights_only: Whether to save only the weights.
        mode: "min", "max", or "auto" to choose by the metric's name.
        save_freq: "epoch", or a number of batches.
        filepath: Where to save. `fit` raises `ValueError` if it has not been set by then.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        filepath: str | os.PathLike[str] | None = None,
    ) -> None:
        # Keras checks the suffix at once.
        placeholder = "unset.weights.h5" if save_weights_only else "unset.keras"
        super().__init__(
            filepath or placeholder,
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath = filepath

    def on_train_begin(self, logs: Any = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has no filepath: pass one, or set the attribute")
        self.filepath = os.fspath(self.filepath)
        super().on_train_begin(logs)
