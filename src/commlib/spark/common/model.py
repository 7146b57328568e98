"""What `TorchModel` and `KerasModel` share: adding a model's predictions to a DataFrame."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml import Model as SparkModel
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame, functions

from commlib.spark.common import arrays, columns, frameworks, params
from commlib.spark.common.archive import Parts
from commlib.spark.common.arrays import Array
from commlib.spark.common.dataset import shaped
from commlib.spark.common.errors import InputError
from commlib.spark.common.params import CheckedParam
from commlib.spark.common.persistence import Persistent
from commlib.spark.common.predictor import predicting

_MOST_ROWS = 1024
_MOST_VALUES = 1 << 21


class Model(SparkModel, Persistent):  # type: ignore[misc]
    _kind = "Model"

    model = CheckedParam("the trained model")
    history = CheckedParam("the losses and metrics of each epoch")
    run_id = CheckedParam("the run's name in the store", params.text)
    feature_columns = CheckedParam("the columns that are the model's inputs", params.names)
    label_columns = CheckedParam("the columns that it was trained to match", params.names)
    input_shapes = CheckedParam("the shape of each feature column", params.shapes)
    output_cols = CheckedParam("the columns to add, by default LABEL__output", params.names)
    output_sizes = CheckedParam("the size of each output's vectors, or 0 for plain numbers")
    batch_size = CheckedParam("the rows to predict at a time", params.at_least(1))

    def getOutputCols(self) -> list[str]:
        """Return the names of the columns that `transform` adds."""
        given: list[str] | None = self.getOrDefault("output_cols")
        return given or [f"{label}__output" for label in self.getLabelColumns() or ()]

    def _transform(self, dataset: DataFrame) -> DataFrame:
        values, outputs = self._values(), self.getOutputCols()
        if values["model"] is None or not values["feature_columns"] or not outputs:
            raise ValueError(
                f"{type(self).__name__} needs model, feature_columns, and either output_cols or "
                "label_columns"
            )
        params.check_count(values, "input_shapes", "feature_columns")
        features = functions.struct(*columns.select(dataset, values["feature_columns"]))
        if taken := [name for name in outputs if name in dataset.columns]:
            raise ValueError(f"the DataFrame has a column {taken[0]!r} already: see setOutputCols")
        framework = frameworks.load(self._framework)
        objects = {name: values[name] for name in ("model", "custom_objects") if name in values}
        scorer = _Scorer(
            self._framework,
            framework.variables(),
            framework.pack(objects),
            values["feature_columns"],
            values["input_shapes"],
            values["batch_size"],
        )
        sizes = values["output_sizes"] or scorer.measure(dataset.select(features))
        if len(sizes) != len(outputs):
            raise ValueError(f"the model has {len(sizes)} outputs, but their columns are {outputs}")

        kinds = ", ".join(
            f"`{i}`: {'array<double>' if n else 'double'}" for i, n in enumerate(sizes)
        )
        score = functions.arrow_udf(replace(scorer, sizes=sizes).as_function(), f"struct<{kinds}>")
        scored = dataset.withColumn(self.uid, score(features))
        added = {}
        for index, (name, size) in enumerate(zip(outputs, sizes, strict=True)):
            column = columns.named(self.uid)[str(index)]
            added[name] = array_to_vector(column) if size else column
        return scored.withColumns(added).drop(self.uid)


@dataclass(frozen=True)
class _Scorer:
    framework: str
    variables: dict[str, str]
    objects: Parts
    names: list[str]
    shapes: list[list[int]] | None
    batch_size: int | None
    sizes: list[int] | None = None

    def measure(self, features: DataFrame) -> list[int]:
        """On the driver: predict for one row, since Spark must know the columns' types first."""
        first = features.limit(1).toArrow().column(0).combine_chunks()
        if not len(first):
            raise ValueError("with no rows to try the model on, it needs output_sizes")
        predict = frameworks.load(self.framework).predictor(self.objects)
        return [each.size if each.size > 1 else 0 for each in predict(self._inputs(first))]

    def as_function(self) -> Callable[[Iterator[pa.Array]], Iterator[pa.Array]]:
        def predict(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
            return self._score(batches)

        return predict

    def _score(self, batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        filled = filter(len, batches)
        if (first := next(filled, None)) is None:
            return  # An empty partition needs no model.
        with predicting(self.framework, self.variables, self.objects) as predict:
            for rows in itertools.chain([first], filled):
                step = self.batch_size or self._rows_that_fit(rows)
                pieces = (rows.slice(start, step) for start in range(0, len(rows), step))
                yield pa.concat_arrays(
                    [self._as_rows(predict(self._inputs(p)), len(p)) for p in pieces]
                )

    def _rows_that_fit(self, rows: pa.Array) -> int:
        shapes = map(arrays.row_shape, rows.flatten(), self.names)
        return max(1, min(_MOST_ROWS, _MOST_VALUES // max(1, sum(map(math.prod, shapes)))))

    def _inputs(self, rows: pa.Array) -> list[Array]:
        values = dict(
            zip(self.names, map(arrays.to_numpy, rows.flatten(), self.names), strict=True)
        )
        return shaped(values, self.names, self.shapes)

    def _as_rows(self, outputs: list[Array], count: int) -> pa.Array:
        assert self.sizes is not None
        if [each.size for each in outputs] != [count * max(1, size) for size in self.sizes]:
            raise InputError(
                f"for {count} rows the model gave the shapes {[each.shape for each in outputs]}, "
                f"but output_sizes is {self.sizes}"
            )
        fields: list[Any] = []
        for output, size in zip(outputs, self.sizes, strict=True):
            flat = pa.array(output.astype(np.float64).ravel())
            starts = np.arange(count + 1, dtype=np.int32) * size
            fields.append(pa.ListArray.from_arrays(starts, flat) if size else flat)
        return pa.StructArray.from_arrays(fields, [str(index) for index in range(len(fields))])
