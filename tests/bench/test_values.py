import numpy as np
import pytest

from commlib.bench.worker.collectives.values import Values
from commlib.bench.workloads.collectives.results import DTYPES


@pytest.fixture(params=[(dtype, ranks) for dtype in DTYPES for ranks in (1, 2, 3, 64)], ids=str)
def case(request):
    dtype, ranks = request.param
    if dtype == "bfloat16":
        pytest.importorskip("ml_dtypes", reason="NumPy has no bfloat16 of its own")
    values = Values(dtype, ranks)
    assert values.dtype.itemsize == DTYPES[dtype]
    return values, ranks


def test_the_total_is_exact_in_any_order(case):
    values, ranks = case
    inputs = np.zeros((ranks, 20_000), values.dtype)
    origins = [(rank, 0) for rank in range(ranks)]
    for x, origin in zip(inputs, origins, strict=True):
        values.fill(x, origin, generation=1)
    for order in (inputs, inputs[::-1]):
        total = np.zeros(20_000, values.dtype)
        for x in order:
            total += x
        assert np.array_equal(total, inputs.astype(np.float64).sum(axis=0))
        assert values.count_wrong(total, origins, generation=1) == 0
    total[[0, 8191, -1]] = 0
    assert values.count_wrong(total, origins, generation=1) == 3


@pytest.mark.parametrize(("origin", "generation"), [((1, 0), 1), ((0, 1), 1), ((0, 0), 2)])
def test_another_rank_s_block_or_a_stale_one_is_wrong(origin, generation):
    values, x = Values("float32", 2), np.zeros(1000, np.float32)
    values.fill(x, origin, generation)
    assert values.count_wrong(x, [(0, 0)], generation=1) > 990


def test_a_whole_batch_of_sums_neither_overflows_nor_vanishes(case):
    values, ranks = case
    x = np.full(1, values.seed, values.dtype)
    for _ in range(values.headroom):
        before = float(x[0])
        x *= values.dtype.type(ranks)
        assert 0 < before <= float(x[0]) < np.inf
