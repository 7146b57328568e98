"""What the two estimators share: their params, and the driver's part in a fit."""

import dataclasses
import secrets
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

from pyspark.ml import Estimator as SparkEstimator
from pyspark.sql import DataFrame

from commlib._util import checks
from commlib.launch import LostOutputError, RankError
from commlib.spark import runner
from commlib.spark.common import columns, fitting, frameworks, params
from commlib.spark.common.backend import SparkBackend
from commlib.spark.common.checkpoints import Checkpoint, CheckpointManager
from commlib.spark.common.errors import InputError
from commlib.spark.common.model import Model
from commlib.spark.common.params import CheckedParam, at_least
from commlib.spark.common.persistence import Persistent
from commlib.spark.common.plan import FitPlan, FitResult
from commlib.spark.common.store import Store, check_run_id

# A param map that changes only these still means the same run.
_PARAMS_THAT_KEEP_THE_RUN = frozenset(
    ["backend", "backend_env", "epochs", "num_proc", "start_timeout", "store", "use_gpu", "verbose"]
)
_NO_EFFECT = "a setting of Horovod's that has no effect"


def _store(name: str, value: Any) -> Store:
    return value if isinstance(value, Store) else Store.create(value)


def _validation(name: str, value: Any) -> float | str:
    """Accept a column's name or a fraction."""
    return value if isinstance(value, str) else checks.number(name, value, at_least=0, below=1)


class Estimator(SparkEstimator, Persistent):  # type: ignore[misc]
    _kind = "Estimator"
    _objects: ClassVar[tuple[str, ...]]
    """The params that the ranks get through the framework's `pack`."""

    model = CheckedParam("the model to train, which is left as it is")
    optimizer = CheckedParam("the optimizer")
    loss = CheckedParam("the loss, or a list with one for each label column")
    loss_weights = CheckedParam("the factor of each loss")
    metrics = CheckedParam("what to record in the history besides the loss")
    gradient_compression = CheckedParam("the optimizer's compressor")
    scale_lr = CheckedParam("whether to multiply the learning rate by num_proc", params.flag, True)

    feature_cols = CheckedParam("the columns that are the model's inputs", params.names)
    label_cols = CheckedParam("the columns that its outputs should match", params.names)
    sample_weight_col = CheckedParam("the column with each row's weight", params.text)
    input_shapes = CheckedParam("the shape of each feature column", params.shapes)
    label_shapes = CheckedParam("the shape of each label column", params.shapes)
    validation = CheckedParam(
        "the fraction of rows to hold out, or a column that says so", _validation
    )
    transformation_fn = CheckedParam("a function of each batch, in pandas", params.function)

    epochs = CheckedParam("the number of epochs, those of a checkpoint included", at_least(1), 1)
    batch_size = CheckedParam("the rows in a rank's batch", at_least(1), 32)
    val_batch_size = CheckedParam("the rows in a batch of validation", at_least(1))
    train_steps_per_epoch = CheckedParam("the batches in an epoch", at_least(1))
    validation_steps_per_epoch = CheckedParam("the most batches of validation", at_least(1))
    shuffle = CheckedParam("whether to shuffle for each epoch", params.flag, True)
    shuffle_buffer_size = CheckedParam("the rows to shuffle at a time", at_least(0))
    random_seed = CheckedParam(
        "the seed of the split, the shuffling and the framework", at_least(0)
    )

    store = CheckedParam("the Store for checkpoints, or its address", _store)
    run_id = CheckedParam("the run's name in the store", lambda _, value: check_run_id(value))

    num_proc = CheckedParam("the number of ranks", at_least(1))
    backend = CheckedParam(
        "how to start the ranks", params.instance_of(SparkBackend, "a SparkBackend")
    )
    backend_env = CheckedParam("variables for the ranks", params.mapping)
    start_timeout = CheckedParam("how long to wait for Spark's tasks", params.seconds)
    use_gpu = CheckedParam("whether to train on GPUs, where there are any", params.flag, True)
    verbose = CheckedParam("how much rank 0 prints, from 0 to 2", lambda _, value: int(value), 1)

    inmemory_cache_all = CheckedParam(_NO_EFFECT)
    mp_start_method = CheckedParam(_NO_EFFECT)
    partitions_per_process = CheckedParam(_NO_EFFECT)
    reader_pool_type = CheckedParam(_NO_EFFECT)
    train_reader_num_workers = CheckedParam(_NO_EFFECT)
    val_reader_num_workers = CheckedParam(_NO_EFFECT)

    def copy(self, extra: Mapping[Any, Any] | None = None) -> Self:
        """Return a copy of this estimator.

        Args:
            extra: A param map to apply to the copy. If it changes the model that would be trained,
                and sets no `run_id`, the copy gets a new run, so that it resumes no checkpoint.
        """
        other: Self = super().copy(extra)
        # In a pipeline, another stage's params change the rows.
        changed = {param.name if param.parent == self.uid else "rows" for param in extra or ()}
        if changed - _PARAMS_THAT_KEEP_THE_RUN and "run_id" not in changed and self.getRunId():
            other.setRunId(_new_run_id(self.getRunId()))
        return other

    def fitMultiple(
        self, dataset: DataFrame, paramMaps: Sequence[Mapping[Any, Any]]
    ) -> Iterator[tuple[int, Model]]:
        """Fit one model for each param map, each as a run of its own.

        Args:
            dataset: The rows to train on.
            paramMaps: The params to change for each model.

        Returns:
            An iterator of (index into `paramMaps`, model), which trains as it is advanced.
        """
        # The folds of a cross-validation differ only in their rows, and must not resume each other.
        if run_id := self.getRunId():
            paramMaps = [{self.run_id: _new_run_id(run_id), **each} for each in paramMaps]
        fits: Iterator[tuple[int, Model]] = super().fitMultiple(dataset, paramMaps)
        return fits

    def _check(self, values: dict[str, Any]) -> None:
        """Raise for params that do not go together."""
        for name in "model", "feature_cols", "label_cols":
            if values[name] is None:
                raise ValueError(f"{type(self).__name__} needs {name}")
        params.check_count(values, "input_shapes", "feature_cols")
        params.check_count(values, "label_shapes", "label_cols")
        if values["backend"] is not None and values["num_proc"] is not None:
            raise ValueError("give num_proc to the backend or to the estimator, but not to both")

    def _model(self, trained: FitResult, **params: Any) -> Model:
        raise NotImplementedError

    def _fit(self, dataset: DataFrame) -> Model:
        values = self._values()
        plan, checkpoints = self._plan(values)
        any_type = plan.transformation_fn is not None
        chosen = columns.select(dataset, plan.columns, any_type=any_type)
        frame = dataset.select(
            *chosen, columns.validation_flag(dataset, plan.validation, plan.seed)
        )
        if checkpoints is not None:
            checkpoints.check_writable()

        backend = values["backend"] or SparkBackend(values["num_proc"])
        env = frameworks.load(self._framework).variables() | dict(values["backend_env"] or {})
        options = backend.options(env, values["start_timeout"])
        save = checkpoints.save if checkpoints else None
        try:
            trained, *_ = runner.launch(options, fitting.on_rank, [plan], None, frame, save)
            assert trained is not None
        except runner.NoTasksError:
            raise InputError("the DataFrame has no rows") from None
        except RankError as error:
            if isinstance(error.__cause__, InputError):
                raise error.__cause__ from None
            raise
        except LostOutputError as error:
            error.results = [self._fitted(dataset, plan, error.results[0])]
            raise
        return self._fitted(dataset, plan, trained)

    def _fitted(self, dataset: DataFrame, plan: FitPlan, trained: FitResult) -> Model:
        label_types = [columns.type_of(dataset, name) for name in plan.label_cols]
        return self._model(
            trained,
            feature_columns=plan.feature_cols,
            label_columns=plan.label_cols,
            input_shapes=plan.input_shapes,
            output_sizes=[
                size if size > 1 or columns.is_vector(kind) else 0
                for size, kind in zip(trained.output_sizes, label_types, strict=True)
            ],
            run_id=plan.run_id,
        )

    def _plan(self, values: dict[str, Any]) -> tuple[FitPlan, CheckpointManager | None]:
        self._check(values)
        run_id, store = values["run_id"] or _new_run_id(self._framework), values["store"]
        checkpoints = CheckpointManager(store, run_id) if store and store.saving_runs() else None
        resumed = checkpoints.latest() if checkpoints else None
        seed = secrets.randbits(31) if values["random_seed"] is None else values["random_seed"]
        if resumed is not None:
            self._check_resumable(resumed, run_id, values["epochs"])
        objects = {name: values[name] for name in self._objects}
        own: dict[str, Any] = {
            "framework": self._framework,
            "objects": frameworks.load(self._framework).pack(objects),
            "run_id": run_id,
            "resumed": resumed,
            "saves_checkpoints": checkpoints is not None,
            "seed": seed if resumed is None else resumed.seed,
        }
        known = values | own
        return FitPlan(**{f.name: known[f.name] for f in dataclasses.fields(FitPlan)}), checkpoints

    def _check_resumable(self, resumed: Checkpoint, run_id: str, epochs: int) -> None:
        if resumed.framework != self._framework:
            raise ValueError(f"the run {run_id!r} is of {resumed.framework}: choose a new run_id")
        if resumed.epochs > epochs:
            raise ValueError(
                f"the run {run_id!r} has had {resumed.epochs} epochs already, and epochs={epochs} "
                "counts those too: ask for more, or choose a new run_id"
            )
        if resumed.rows is None:
            warnings.warn(
                f"the checkpoint of the run {run_id!r} has no record of its rows, so they are "
                "taken to be these",
                stacklevel=2,
            )
        if resumed.epochs == epochs:
            warnings.warn(
                f"the run {run_id!r} has had its {epochs} epochs, so its model is returned with no "
                "training: for other params, choose a new run_id",
                stacklevel=2,
            )


def _new_run_id(stem: str) -> str:
    return f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
