"""From Arrow batches to a rank's batches. This needs no JVM."""

import dataclasses
import decimal
import itertools
from contextlib import closing

import numpy as np
import pytest

pytest.importorskip("pyspark", "4.1")

import pyarrow as pa

from commlib.spark.common import arrays, fingerprint, spool
from commlib.spark.common.dataset import RankDataset
from commlib.spark.common.errors import InputError
from commlib.spark.common.plan import FitPlan

VECTOR = pa.struct(
    [
        ("type", pa.int8()),
        ("size", pa.int32()),
        ("indices", pa.list_(pa.int32())),
        ("values", pa.list_(pa.float64())),
    ]
)


def dense(*values):
    return {"type": 1, "values": values}


def sparse(size, entries):
    return {"type": 0, "size": size, "indices": list(entries), "values": list(entries.values())}


def plan(**given):
    usual = dict.fromkeys(field.name for field in dataclasses.fields(FitPlan))
    usual |= {"feature_cols": ["x"], "label_cols": ["x"], "batch_size": 4, "seed": 7}
    return FitPlan(**usual | given)


def numbered(first, count, held_out=0):
    flags = np.arange(count) < held_out
    return pa.record_batch({"0": np.arange(first, first + count), "flag": flags})


def rows_of(batches):
    return [int(value) for batch in batches for value in batch.features[0]]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([True, False, True]), [True, False, True]),
        (pa.array(map(decimal.Decimal, ["1.5", "2.25", "0"])), [1.5, 2.25, 0]),
        (pa.array([[[1], [2]], [[3], [4]], [[5], [6]]]), [[[1], [2]], [[3], [4]], [[5], [6]]]),
        (pa.array([dense(1, 2), dense(3, 4), dense(5, 6)], VECTOR), [[1, 2], [3, 4], [5, 6]]),
        (
            pa.array([sparse(3, {2: 9}), dense(1, 2, 3), sparse(3, {}), sparse(3, {0: 4})], VECTOR),
            [[0, 0, 9], [1, 2, 3], [0, 0, 0], [4, 0, 0]],
        ),
    ],
)
def test_any_slice_of_a_column_becomes_its_rows(column, expected):
    for start, stop in itertools.combinations(range(len(column) + 1), 2):
        assert arrays.to_numpy(column[start:stop], "x").tolist() == expected[start:stop]


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (pa.array([1, None]), "'x' has nulls"),
        (pa.array([[1, None]]), "'x' has nulls"),
        (pa.array([dense(1), None], VECTOR), "'x' has nulls"),
        (pa.array([[1], [1, 2]]), "'x' must all have one size, but there are 1 and 2"),
        (pa.array([[[1], [1, 2]]]), "one size"),
        (pa.array([dense(1, 2), sparse(3, {})], VECTOR), "2 and 3"),
    ],
)
def test_nulls_and_uneven_rows_name_their_column(column, words):
    with pytest.raises(InputError, match=words):
        arrays.to_numpy(column, "x")


def test_a_shape_is_a_rows_or_a_batchs():
    rows = np.zeros((5, 6))
    assert arrays.reshaped(rows, [-1, 2, 3], "x").shape == (5, 2, 3)
    assert arrays.reshaped(rows, [3, -1], "x").shape == (5, 3, 2)
    with pytest.raises(InputError, match=r"6 values in each row.*\[3\]"):
        arrays.reshaped(rows, [-1, 3], "x")


def test_rows_far_beyond_the_window_are_shuffled_in_little_memory(monkeypatch):
    monkeypatch.setattr(spool, "CHUNK_BYTES", 1 << 15)
    monkeypatch.setattr(spool, "WINDOW_BYTES", 1 << 19)
    total, before = 1 << 22, pa.total_allocated_bytes()
    with closing(spool.Spool()) as rows:
        for first in range(0, total, 1 << 16):
            rows.append(pa.table({"x": np.arange(first, first + (1 << 16))}))
        seen, peak, firsts = np.zeros(total, int), 0, []
        for batch in rows.shuffled([1 << 12] * (total >> 12), np.random.default_rng(0)):
            values = batch["x"].to_numpy()
            np.add.at(seen, values, 1)
            firsts.append(values[0])
            peak = max(peak, pa.total_allocated_bytes() - before)
    assert (seen == 1).all()
    assert peak < total * 8 / 16
    assert abs(np.corrcoef(firsts, range(len(firsts)))[0, 1]) < 0.2


@pytest.mark.parametrize("counts", [(23, 0, 0), (0, 1, 22), (8, 8, 7), (1, 1, 1), (0, 9000, 2)])
def test_ranks_take_the_same_steps_and_every_row_is_used(pool, counts):
    @pool.on_ranks("shm", 3)
    def results(comm):
        spool.CHUNK_BYTES = 1 << 10
        batch = numbered(sum(counts[: comm.rank]), counts[comm.rank])
        with closing(RankDataset(plan(shuffle=True), [batch])) as dataset:
            dataset.rebalance(comm)
            return dataset.training_sizes, *(
                rows_of(dataset.training_batches(e)) for e in (0, 0, 1)
            )

    sizes, first, again, second = zip(*results, strict=True)
    assert sizes[0] == sizes[1] == sizes[2]
    assert sum(sizes[0]) == -(-sum(counts) // 3)
    assert sizes[0] == [1] or 1 not in sizes[0]
    assert sorted(row for rows in first for row in set(rows)) == list(range(sum(counts)))
    assert first == again
    assert first != second or sum(counts) == 3


def test_validation_rows_are_used_once_and_never_trained_on(pool):
    @pool.on_ranks("shm", 3)
    def results(comm):
        batches = [numbered(0, 20, held_out=2)] if comm.rank == 2 else []
        with closing(RankDataset(plan(validation="flag"), batches)) as dataset:
            dataset.rebalance(comm)
            return rows_of(dataset.training_batches(0)), rows_of(dataset.validation_batches())

    training, validation = (sorted(itertools.chain(*each)) for each in zip(*results, strict=True))
    assert (training, validation) == (list(range(2, 20)), [0, 1])


@pytest.mark.parametrize(
    ("batches", "validation", "words"),
    [
        ([numbered(0, 2), None, None], None, "2 rows to train on, and each of the 3 ranks"),
        ([numbered(0, 9), None, None], 0.01, "selects none of the 9 rows"),
        (
            [pa.record_batch({"0": [[0.0] * n], "flag": [False]}) for n in (2, 2, 3)],
            None,
            "there are [2] and [3]",
        ),
    ],
)
def test_every_rank_refuses_what_only_all_can_see(pool, batches, validation, words):
    @pool.on_ranks("shm", 3)
    def messages(comm):
        with closing(
            RankDataset(plan(validation=validation), filter(None, [batches[comm.rank]]))
        ) as dataset:
            try:
                dataset.rebalance(comm)
            except InputError as error:
                return str(error)

    assert all(words in message for message in messages), messages


def test_short_epochs_without_shuffling_go_on_where_the_last_ended(pool):
    @pool.on_ranks("shm", 1)
    def results(comm):
        with closing(
            RankDataset(plan(train_steps_per_epoch=1), [numbered(0, 6), numbered(6, 4)])
        ) as dataset:
            dataset.rebalance(comm)
            return [rows_of(dataset.training_batches(epoch)) for epoch in range(3)]

    assert results == [[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1]]]


def test_a_transformation_makes_numbers_of_any_column(pool):
    texts = pa.record_batch(
        {
            "0": ["ab", None],
            "1": pa.array([dense(1), sparse(2, {1: 5})], VECTOR),
            "flag": [False] * 2,
        }
    )

    def encode(frame):
        return frame.assign(x=[[len(text), 0] for text in frame.x.fillna("")], y=frame.y.map(sum))

    @pool.on_ranks("shm", 1)
    def results(comm):
        with closing(
            RankDataset(plan(label_cols=["y"], transformation_fn=encode), [texts])
        ) as dataset:
            dataset.rebalance(comm)
            return dataset.sample()

    assert results[0].features[0].tolist() == [[2, 0], [0, 0]]
    assert results[0].labels[0].tolist() == [1, 5]


@pytest.mark.parametrize(
    "values",
    [
        [0, 1, None, -1, 2**53, 2**53 + 1],
        [0.0, 1.5, None, 1e30],
        [True, False, None],
        ["", "a", None, "None"],
        [b"", b"\xff", None],
        [decimal.Decimal("1.5"), decimal.Decimal("2.5")],
        [[], [0], [0, 0], [1, 2], [2, 1], [None], None],
        [[[1], [2]], [[1, 2]], [[1, 2], []]],
        pa.array([dense(1, 2), dense(2, 1), sparse(2, {0: 1}), sparse(2, {1: 1}), None], VECTOR),
        pa.array([[("a", 1)], [("a", 2)], []], pa.map_(pa.string(), pa.int64())),
    ],
)
def test_the_checksum_tells_rows_apart_but_not_their_order(values):
    column = pa.array(values)
    each = [fingerprint.checksum([column[i : i + 1]]) for i in range(len(column))]
    assert len(set(each)) == len(column)
    assert fingerprint.checksum([column[::-1]]) == sum(each) % 2**64


def test_the_checksum_is_the_one_that_stored_checkpoints_hold():
    columns = [pa.array([[0.1, 2.0], [3.0, -4.0]]), pa.array([7, None]), pa.array(["a", "é"])]
    assert fingerprint.checksum(columns) == 0x46B28F3EA9AD8338
    last_bits = pa.array([[np.nextafter(0.1, 1), 2.0], [3.0, -4.0]])
    assert fingerprint.checksum([last_bits, *columns[1:]]) == fingerprint.checksum(columns)
