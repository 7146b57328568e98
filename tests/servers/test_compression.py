"""Compressed sums through the servers."""

import gc

import numpy as np
import pytest
from serving import count_pieces

from commlib import MismatchError
from commlib.training import basics, byteps, collectives, lossy
from commlib.training.compression import Lossy

COUNT = 200 * 512
COMPRESSORS = {
    "onebit": (Lossy.onebit, 25),
    "topk": (lambda: Lossy.topk(0.1), 4),
    "randomk": (lambda: Lossy.randomk(0.5), 1.9),
    "dithering": (lambda: Lossy.dithering(7), 7),
    "minmax": (Lossy.minmax, 3.8),
}


@pytest.fixture(scope="module", params=["shm", "mixed"])
def transport(request):
    return request.param


def mean(x, compressor):
    return lossy.allreduce([x], compressor=compressor, keys=["x"], name="x", names=[""]).wait()[0]


def gradients(step=0):
    return [np.random.default_rng([r, step]).standard_normal(COUNT, "float32") for r in range(3)]


def test_onebit_follows_a_simulation_with_residuals_on_both_sides(served, transport):
    def signs(x):
        blocks = x.reshape(-1, 512)
        return (np.where(blocks < 0, -1, 1) * abs(blocks).mean(1, keepdims=True)).ravel()

    @served
    def results(rank):
        compressor = Lossy.onebit()
        return [mean(gradients(step)[rank], compressor) for step in range(3)]

    local_groups = [[0, 2], [1]] if transport == "mixed" else [[0], [1], [2]]
    residuals, kept = np.zeros((len(local_groups), COUNT)), np.zeros(COUNT)
    for step in range(3):
        residuals += [sum(gradients(step)[rank] for rank in group) for group in local_groups]
        sent = np.array([signs(each) for each in residuals])
        residuals -= sent
        kept += sent.sum(0) / 3
        expected = signs(kept)
        kept -= expected
        # A value next to zero may take the other sign in float32.
        assert np.isclose(results[0][step], expected, rtol=1e-3).mean() > 0.999
        assert all(np.array_equal(each[step], results[0][step]) for each in results)


@pytest.mark.parametrize("name", COMPRESSORS)
def test_few_bytes_are_sent_nothing_is_lost_and_the_bits_repeat(served, name):
    @served
    def _(rank):
        client, sent = basics.global_process_set.negotiator().servers, count_pieces()
        make, ratio = COMPRESSORS[name]
        compressor, inputs = make(), gradients()
        first = mean(inputs[rank], compressor)
        assert sum(sent) * ratio < 4 * COUNT
        assert bool(sent) == client.pushes
        average = sum(mean(inputs[rank], compressor) for _ in range(40)) / 40
        assert np.linalg.norm(average - sum(inputs) / 3) < 0.3 * np.linalg.norm(sum(inputs) / 3)
        # The servers' residuals end with the compressor, even if a new one gets its address.
        del compressor
        gc.collect()
        assert np.array_equal(mean(inputs[rank], make()), first)
        assert len(client.residuals) == (rank == 0)


def test_an_overflow_reaches_every_rank_and_corrupts_no_residual(served):
    @served
    def _(rank):
        compressor, ones = Lossy.topk(0.5), np.ones(COUNT, "float32")
        assert np.isnan(mean(ones * (np.inf if rank == 1 else 1), compressor)).all()
        (total,) = lossy.allreduce(
            [ones * 3e38], compressor=compressor, keys=["x"], name="x", names=[""], op=basics.Sum
        ).wait()
        assert np.isnan(total).all()
        assert abs(mean(ones, compressor)).max() < 4


def test_a_joined_rank_0_takes_part_and_other_compressors_are_named(served):
    @served
    def _(rank):
        x = np.full(COUNT, 3, "float32")
        with pytest.raises(MismatchError, match=r"(?s)onebit.*minmax"):
            mean(x, Lossy.minmax() if rank else Lossy.onebit())
        if rank:
            assert np.allclose(mean(x, Lossy.onebit()), 2)
        collectives.join().wait()


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"compressor": "onebit", "k": 1, "ef": ""}, Lossy.onebit(False, error_feedback=False)),
        ({"compressor": "topk", "k": 0.01, "ef": "vanilla"}, Lossy.topk(0.01)),
        (
            {"compressor": "randomk", "k": 8, "ef": "vanilla", "momentum": "nesterov", "seed": 5},
            Lossy.randomk(8, momentum=0.9, seed=5),
        ),
        (
            {"compressor": "dithering", "k": 3.0, "partition": "natural", "normalize": "l2"},
            Lossy.dithering(3, "natural", "l2"),
        ),
    ],
)
def test_bytepss_options_give_our_compressors(params, expected):
    assert byteps.compressor_from(params, 0.9).method == expected.method


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"compressor": "twobit"}, "compressor must be 'onebit' or"),
        ({"compressor": "topk"}, "topk needs k"),
        ({"compressor": "topk", "k": 0}, "k must be a fraction"),
        ({"compressor": "onebit", "ef": "other"}, "ef must be 'vanilla'"),
        ({"compressor": "onebit", "momentum": "nesterov"}, "the optimizer's momentum"),
        ({"compresor": "onebit"}, "not 'compresor'"),
    ],
)
def test_a_bad_option_is_named(params, words):
    with pytest.raises(ValueError, match=words):
        byteps.compressor_from(params, None)


def test_declaring_a_name_again_keeps_its_compressor(monkeypatch):
    monkeypatch.setattr(byteps, "_declared", {})
    options = {"byteps_compressor_type": "dithering", "byteps_compressor_k": "4"}
    byteps.declare("w", **options, byteps_dithering_partition="1")
    first = byteps.declared_compressor("w")
    assert first.method == Lossy.dithering(4, "natural").method
    byteps.declare("w", **options, byteps_dithering_partition="1")
    byteps.declare("w")
    assert byteps.declared_compressor("w") is first
    assert byteps.declared_compressor("other") is None
    with pytest.raises(TypeError, match="but not byteps_k"):
        byteps.declare("w", byteps_k=1)
