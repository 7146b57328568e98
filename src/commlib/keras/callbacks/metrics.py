"""Giving all ranks the same metrics."""

from typing import Any

import keras
import numpy as np

from commlib.training import collectives


class MetricAverageCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Averages an epoch's logs over the ranks. List it before the callbacks that read them.

    Args:
        device: Has no effect.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if logs is None:
            return
        names = sorted(name for name, value in logs.items() if _is_numeric(value))
        values = [np.asarray(keras.ops.convert_to_numpy(logs[name]), np.float64) for name in names]
        means = collectives.allreduce(values, name="metrics", names=names).wait()
        for name, mean in zip(names, means, strict=True):
            logs[name] = mean if mean.ndim else float(mean)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSU"
    return isinstance(value, int | float) or bool(keras.ops.is_tensor(value))
