"""Pickles that an earlier release wrote."""

import pickle

import pytest
from stored.write import FOLDER

mx = pytest.importorskip("mxnet")


def test_pickled_casts_are_todays():
    from commlib.mxnet import Compression

    casts = pickle.loads((FOLDER / "compressors/casts-mxnet.pkl").read_bytes())
    assert casts == {name: getattr(Compression, name) for name in ("none", "fp16", "bf16")}


def test_a_pickled_optimizer_steps(on_mxnet):
    @on_mxnet
    def weights(rank):
        optimizer = pickle.loads((FOLDER / "mxnet-optimizer.pkl").read_bytes())
        weight = mx.nd.zeros(2)
        optimizer.update(0, weight, mx.nd.full(2, rank + 1), None)
        return weight.asnumpy().tolist()

    # The rate is 0.5, and the mean gradient 2.
    assert weights == [pytest.approx([-1, -1], rel=1e-2)] * 3
