"""A rank's share of a DataFrame, as the batches of each epoch."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from commlib.communicator import Communicator
from commlib.communicator.privacy import PrivateCalls
from commlib.spark.common import arrays, fingerprint, spool
from commlib.spark.common.arrays import Array, Shape
from commlib.spark.common.errors import InputError
from commlib.spark.common.plan import FitPlan


class Batch(NamedTuple):
    features: list[Array]
    labels: list[Array]
    weights: Array | None


class RankDataset:
    """Reads `partition`, whose columns are those of the plan and then the validation flag."""

    def __init__(self, plan: FitPlan, partition: Iterable[pa.RecordBatch]) -> None:
        self._plan = plan
        self._training, self._validation = spool.Spool(), spool.Spool()
        self._shapes: dict[str, Shape] = {}
        self._rank = 0
        self._checksum = 0
        self.fingerprint = ""
        """Of all the ranks' rows, if the plan has checkpoints."""
        self.training_sizes: list[int] = []
        """The rows in each batch of an epoch, which are the same on every rank."""
        self.validation_sizes: list[int] = []
        for batch in partition:
            if len(batch):
                self._add_batch(batch)

    def close(self) -> None:
        self._training.close()
        self._validation.close()

    def rebalance(self, comm: Communicator) -> None:
        """Collective: move rows until the ranks' counts differ by one at most."""
        plan, self._rank = self._plan, comm.rank
        mine = self._training.rows, self._validation.rows, self._shapes, self._checksum
        training, validation, shapes, checksums = zip(*comm.allgather_object(mine), strict=True)
        count = sum(training + validation)
        self.fingerprint = f"{count} rows with the checksum {fingerprint.total(checksums):016x}"
        for name, shape in itertools.chain(*(each.items() for each in shapes)):
            self._record_shape(name, shape)
        if sum(training) < comm.size:
            raise InputError(
                f"the DataFrame has {sum(training)} rows to train on, and each of the "
                f"{comm.size} ranks needs at least one"
            )
        if plan.validation and not sum(validation):
            raise InputError(
                f"validation={plan.validation!r} selects none of the {sum(training)} rows"
            )
        _move_rows(self._training, training, comm)
        _move_rows(self._validation, validation, comm)
        # A rank that is a row short repeats one.
        self.training_sizes = _sizes(math.ceil(sum(training) / comm.size), plan.batch_size)
        if plan.train_steps_per_epoch:
            self.training_sizes = [plan.batch_size] * plan.train_steps_per_epoch
        every = _sizes(self._validation.rows, plan.val_batch_size or plan.batch_size)
        self.validation_sizes = every[: plan.validation_steps_per_epoch]

    def training_batches(self, epoch: int) -> Iterator[Batch]:
        plan, sizes = self._plan, self.training_sizes
        if plan.shuffle and plan.shuffle_buffer_size != 0:
            generator = np.random.default_rng([plan.seed, self._rank, epoch])
            tables = self._training.shuffled(sizes, generator, plan.shuffle_buffer_size)
        else:
            # Short epochs would otherwise all see the same rows.
            first_row = epoch * sum(sizes) if plan.train_steps_per_epoch else 0
            tables = self._training.in_order(sizes, first_row)
        return map(self._convert, tables)

    def validation_batches(self) -> Iterator[Batch]:
        return map(self._convert, self._validation.in_order(self.validation_sizes))

    def sample(self) -> Batch:
        """Return a batch from which to learn the shapes."""
        return self._convert(next(self._training.in_order(self.training_sizes[:1])))

    def _add_batch(self, batch: pa.RecordBatch) -> None:
        *columns, flags = batch.columns
        table = pa.table(columns, names=self._plan.columns)
        if self._plan.transformation_fn is None:
            for name, column in zip(self._plan.columns, columns, strict=True):
                self._record_shape(name, arrays.row_shape(column, name))
        is_validation = arrays.to_numpy(flags, str(self._plan.validation))
        if self._plan.saves_checkpoints:
            # Spark draws a fraction anew for each partition, so that split is not part of the rows.
            is_marked = isinstance(self._plan.validation, str)
            self._checksum += fingerprint.checksum(batch.columns if is_marked else columns)
        self._training.append(table.filter(~is_validation))
        self._validation.append(table.filter(is_validation))

    def _record_shape(self, name: str, shape: Shape) -> None:
        if self._shapes.setdefault(name, shape) != shape:
            raise arrays.uneven(name, *sorted([list(self._shapes[name]), list(shape)]))

    def _convert(self, table: pa.Table) -> Batch:
        plan = self._plan
        columns = {name: table[name].combine_chunks() for name in plan.columns}
        if plan.transformation_fn is None:
            values = {name: arrays.to_numpy(column, name) for name, column in columns.items()}
        else:
            values = _transformed(columns, plan.transformation_fn)
        weight = plan.sample_weight_col
        return Batch(
            shaped(values, plan.feature_cols, plan.input_shapes),
            shaped(values, plan.label_cols, plan.label_shapes),
            arrays.reshaped(values[weight], [-1], weight) if weight else None,
        )


def shaped(
    values: dict[str, Array], names: list[str], shapes: list[list[int]] | None
) -> list[Array]:
    return [
        arrays.reshaped(values[name], shapes[index] if shapes else None, name)
        for index, name in enumerate(names)
    ]


def _sizes(rows: int, batch_size: int) -> list[int]:
    whole, rest = divmod(rows, batch_size)
    if rest == 1 and whole:  # Batch normalization cannot train on one row.
        return [batch_size] * (whole - 1) + [batch_size + 1]
    return [batch_size] * whole + [rest] * (rest > 0)


def _move_rows(rows: spool.Spool, counts: tuple[int, ...], comm: Communicator) -> None:
    each, extra = divmod(sum(counts), comm.size)
    surplus = [count - each - (rank < extra) for rank, count in enumerate(counts)]
    senders = [rank for rank in range(comm.size) if surplus[rank] > 0]
    receivers = [rank for rank in range(comm.size) if surplus[rank] < 0]
    # All ranks go through the same pairs in the same order, so no two wait for each other.
    for sender, receiver in itertools.product(senders, receivers):
        left = min(surplus[sender], -surplus[receiver])
        surplus[sender] -= left
        surplus[receiver] += left
        while left and comm.rank in (sender, receiver):
            if comm.rank == sender:
                table = rows.pop(left)
                data = np.frombuffer(spool.encode(table), np.uint8)
                with PrivateCalls(comm):
                    comm.send(np.array([len(data)]), receiver)
                    comm.send(data, receiver)
            else:
                with PrivateCalls(comm):
                    (size,) = comm.recv(np.empty(1, int), sender)
                    data = comm.recv(np.empty(size, np.uint8), sender)
                table = spool.decode(data.tobytes())
                rows.append(table)
            left -= len(table)


def _transformed(columns: dict[str, pa.Array], transformation_fn: Any) -> dict[str, Array]:
    import pandas

    frame = pandas.DataFrame(
        {
            name: arrays.vectors_as_rows(column) if arrays.is_vector(column) else column.to_pandas()
            for name, column in columns.items()
        }
    )
    result = transformation_fn(frame)
    if not isinstance(result, pandas.DataFrame) or len(result) != len(frame):
        raise InputError("transformation_fn must return a pandas DataFrame with a row for each row")
    values = {}
    for name in columns:
        try:
            values[name] = np.stack(result[name].to_list())
        except (KeyError, ValueError) as error:
            problem = "is missing" if isinstance(error, KeyError) else "has rows of several sizes"
            raise InputError(f"after transformation_fn the column {name!r} {problem}") from None
        if values[name].dtype.kind not in "biuf":
            raise InputError(f"after transformation_fn the column {name!r} is not all numbers")
    return values
