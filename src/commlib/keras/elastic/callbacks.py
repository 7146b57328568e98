"""Callbacks with which `Model.fit` commits, and goes on where it was. They work in any order."""

from typing import Any

import keras

from commlib._util import checks
from commlib.keras import _compat
from commlib.training.elastic import State


class CommitStateCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Commits the state after every `batches_per_commit` batches, and after each epoch.

    It does so just before the next batch or epoch, once the other callbacks have updated the state.

    Args:
        state: The elastic state.
        batches_per_commit: The batches between two commits.

    Raises:
        TypeError, ValueError: `batches_per_commit` is not a positive integer.
    """

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        self.state = state
        self.batches_per_commit = checks.integer("batches_per_commit", batches_per_commit, 1)
        self._batches = self._first = 0  # since the last commit; of the current call

    def on_train_begin(self, logs: Any = None) -> None:
        self._batches = 0  # as on a rank that has just joined

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._first = batch
        self._commit_after(self.batches_per_commit)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += batch + 1 - self._first  # several, with steps_per_execution

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._commit_after(1)

    def on_train_end(self, logs: Any = None) -> None:
        self._commit_after(1)

    def _commit_after(self, batches: int) -> None:
        if self._batches >= batches:
            self._batches = 0
            self.state.commit()


class UpdateBatchStateCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Counts an epoch's batches in `state.batch`, and shortens a resumed epoch by that many.

    Args:
        state: An elastic state that was made with `batch=0`.

    Raises:
        ValueError: The state has no integer `batch`.
    """

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = _require_counter(state, "batch")
        self._skipped = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._skipped = self.state.batch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = self._skipped + batch + 1
        steps = self.params.get("steps")
        if self._skipped and steps and self.state.batch >= steps and not self.model.stop_training:
            self.model.stop_training = _EndOfEpoch()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0
        if isinstance(self.model.stop_training, _EndOfEpoch):
            self.model.stop_training = False
            _compat.end_dataset_epoch()  # which Keras skips after `stop_training`


class UpdateEpochStateCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Counts the epochs that have ended in `state.epoch`.

    Args:
        state: An elastic state that was made with `epoch=0`.

    Raises:
        ValueError: The state has no integer `epoch`.
    """

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = _require_counter(state, "epoch")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1


class _EndOfEpoch:
    """`stop_training` is the only way to end an epoch. This tells ours from an early stop."""


def _require_counter(state: Any, name: str) -> Any:
    if not isinstance(getattr(state, name, None), int):
        raise ValueError(f"this callback needs a state that was made with {name}=0")
    return state
