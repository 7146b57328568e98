"""What the driver sends to the ranks of a fit, and what rank 0 returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from commlib.spark.common.archive import Parts
from commlib.spark.common.checkpoints import Checkpoint


@dataclass(frozen=True, kw_only=True)
class FitPlan:
    """Fields without a docstring are the estimator's params of that name."""

    framework: str
    objects: Parts
    """The model and what goes with it, which are unpacked only once a GPU is chosen."""
    run_id: str
    resumed: Checkpoint | None
    saves_checkpoints: bool
    seed: int
    feature_cols: list[str]
    label_cols: list[str]
    sample_weight_col: str | None
    validation: float | str | None
    input_shapes: list[list[int]] | None
    label_shapes: list[list[int]] | None
    transformation_fn: Callable[[Any], Any] | None
    epochs: int
    batch_size: int
    val_batch_size: int | None
    train_steps_per_epoch: int | None
    validation_steps_per_epoch: int | None
    shuffle: bool
    shuffle_buffer_size: int | None
    scale_lr: bool
    use_gpu: bool
    verbose: int

    @property
    def columns(self) -> list[str]:
        weights = [self.sample_weight_col] if self.sample_weight_col else []
        return list(dict.fromkeys([*self.feature_cols, *self.label_cols, *weights]))


class FitResult(NamedTuple):
    """What rank 0 returns."""

    objects: Parts
    history: list[dict[str, Any]]
    output_sizes: list[int]
    """How many values each of the model's outputs has for one row."""
