"""Changing the learning rate as training goes on."""

from collections.abc import Callable
from typing import Any

import keras

from commlib.keras import _compat
from commlib.keras.step import innermost
from commlib.training import basics


class LearningRateScheduleCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Sets the learning rate to `initial_lr * multiplier(epoch)`.

    Args:
        initial_lr: The rate that is multiplied.
        multiplier: A function of the epoch, or a number: the decay in each epoch since
            `start_epoch`.
        start_epoch: The first epoch in which it acts.
        end_epoch: The first epoch in which it no longer acts, or None.
        staircase: False sets the rate before every batch, for an epoch with a fraction.
        momentum_correction: Whether to rescale the velocities of SGD and RMSprop with the rate.
        steps_per_epoch: The length of an epoch, if Keras does not know it.

    Raises:
        ValueError: `initial_lr` is None.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr must be a number, not None")
        self.initial_lr = initial_lr
        self.multiplier = (
            multiplier
            if callable(multiplier)
            else lambda epoch: multiplier ** (epoch - start_epoch)
        )
        self.start_epoch, self.end_epoch = start_epoch, end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0
        self._steps = 1

    def on_train_begin(self, logs: Any = None) -> None:
        if self.staircase:
            return
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not self._steps:
            raise ValueError(
                f"the data has no known length: pass steps_per_epoch to {type(self).__name__}"
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.initial_lr * self.multiplier(epoch + batch / self._steps))
        elif batch == 0:
            self._set_rate(self.initial_lr * self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate))

    def _set_rate(self, rate: float) -> None:
        optimizer, old = innermost(self.model.optimizer), self._rate()
        optimizer.learning_rate = float(rate)
        # A compiled step has the momentum as a constant, so it is the velocities that we scale.
        if self.momentum_correction and old and (ratio := self._rate() / old) != 1:
            for velocity in _velocities(optimizer):
                velocity.assign(velocity * ratio)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate linearly from `initial_lr / size()` to `initial_lr`.

    Args:
        initial_lr: The rate at the end of the warm-up.
        warmup_epochs: Its length.
        momentum_correction: Whether to rescale the velocities of SGD and RMSprop with the rate.
        steps_per_epoch: The length of an epoch, if Keras does not know it.
        verbose: 1 has rank 0 print a message at its end.
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # Counting the batch that is about to run, so that the last one has the full rate.
            progress = min((epoch + 1 / self._steps) / warmup_epochs, 1)
            return (1 + progress * (basics.size() - 1)) / basics.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and basics.rank() == 0 and epoch < (self.end_epoch or 0) <= epoch + 1:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")


def _velocities(optimizer: Any) -> list[Any]:
    """Return the variables that have the learning rate multiplied in."""
    found = []
    if isinstance(optimizer, keras.optimizers.SGD) and optimizer.built:
        found = optimizer.momentums
    elif isinstance(optimizer, keras.optimizers.RMSprop) and optimizer.built:
        found = _compat.rmsprop_momentums(optimizer)
    return [velocity for velocity in found if velocity is not None]
