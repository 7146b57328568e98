"""How gradients are divided into buckets."""

import itertools
from types import SimpleNamespace

import numpy as np

from commlib.training.buckets import Bucket, plan
from commlib.training.device_ops import HOST

MIB = 1 << 20


def gradient(count, dtype="uint8", group=None):
    made = SimpleNamespace(name="g", dtype=dtype, shape=(count,), device_ops=HOST, group=group)
    made.attach = lambda slot: setattr(made, "slot", slot)
    return made


def sizes(buckets):
    return [sum(member.shape[0] for member in bucket) for bucket in buckets]


def test_the_last_bucket_is_small_and_none_exceeds_the_threshold():
    gradients = [gradient(MIB) for _ in range(40)]
    assert sizes(plan(gradients, 64 * MIB)) == [6 * MIB, 24 * MIB, 8 * MIB, 2 * MIB]
    assert sizes(plan(gradients[:9], 3 * MIB)) == [MIB, 3 * MIB, 3 * MIB, 2 * MIB]
    assert len(plan(gradients, 0)) == 40
    planned = itertools.chain.from_iterable(plan(gradients, 64 * MIB))
    assert list(map(id, planned)) == list(map(id, gradients))


def test_dtypes_groups_and_counts():
    mixed = [gradient(1), gradient(2, "int8"), gradient(4), gradient(8, group=0)]
    assert sizes(plan([*mixed, gradient(MIB, group=0)], 100)) == [5, 2, MIB + 8]
    assert sizes(plan([gradient(1)] * 7, 0, count=3)) == [2, 2, 3]
    assert sizes(plan([gradient(1)] * 2, 0, count=5)) == [1, 1]


def test_slots_are_aligned_and_apart():
    members = [gradient(count, "float32") for count in (3, 0, 16, 17)]
    bucket = Bucket("b", members)
    bucket.assign(np.arange(sum(shape[0] for _, shape in bucket.layout())))
    assert [list(member.slot) for member in members] == [
        list(range(start, end)) for start, end in ((0, 3), (0, 0), (16, 32), (32, 49))
    ]
