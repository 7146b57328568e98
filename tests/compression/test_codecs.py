"""The codecs, against their definitions in NumPy."""

import numpy as np
import pytest
from harness import BFLOAT16

from benchmarks.compression.definitions import draws, round_trip
from commlib import _core
from commlib.training.compression import Dithering, Lossy, MinMax, OneBit, RandomK, TopK

DITHERINGS = [
    Dithering(levels, partition, norm)
    for levels in (1, 3, 10, 127)
    for partition in ("linear", "natural")
    for norm in ("max", "l2")
]
SPARSE = [kind(k) for kind in (TopK, RandomK) for k in (0.01, 0.9, 1, 700)]
CODECS = [OneBit(), OneBit(scaled=False), MinMax(), *SPARSE, *DITHERINGS]
ONE_OF_EACH = [OneBit(), OneBit(False), MinMax(), TopK(3), RandomK(3), Dithering(3, norm="l2")]


def normal(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count, np.float32)


def inputs():
    yield from (normal(count) for count in (1, 31, 512, 513, 20_011))
    x = normal(5000)
    yield from (x * np.float32(1e30), x * np.float32(1e-41), x**7, np.sort(x), np.abs(x) + 5)
    yield from (np.round(x), np.where(x > 2.8, x, np.float32(0)), x * 0, np.full_like(x, -3))


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_every_kernel_follows_the_definition(codec):
    for seed, x in enumerate(inputs()):
        expected = round_trip(codec, x, seed)
        message = codec.encode(x, seed=seed)
        assert message.size == codec.size(x.size)
        for kernel in _core.kernels():
            assert codec.encode(x, seed=seed, kernel=kernel).tobytes() == message.tobytes()
            np.testing.assert_array_equal(codec.decode(message, x.size, kernel=kernel), expected)
            total = x.copy()
            codec.decode_into(total, message, weight=-0.3, add=True, kernel=kernel)
            np.testing.assert_array_equal(total, x + expected * np.float32(-0.3))


def test_top_k_when_its_sample_misleads():
    x, codec = normal(4096), TopK(300)
    x[draws(256, 0).astype(int) * 4096 >> 32] *= 1000  # all that it looks at
    np.testing.assert_array_equal(codec.decode(codec.encode(x), 4096), round_trip(codec, x))


@pytest.mark.parametrize("codec", DITHERINGS[:8], ids=repr)
def test_dithering_has_no_bias(codec):
    x, times = normal(512), 2000
    errors = np.array([codec.decode(codec.encode(x, seed=s), 512) - x for s in range(times)])
    widest_gap = np.linalg.norm(x, 2 if codec.norm == "l2" else np.inf)
    # A draw deviates by at most half of that. Rounding to the nearest level would fail both.
    assert np.abs(errors.mean(axis=0)).max() < 5 * widest_gap / 2 / np.sqrt(times)
    outwards = errors * np.sign(x)
    assert abs(outwards.mean()) < 5 * outwards.std() / np.sqrt(outwards.size)


def test_random_k_picks_every_value_as_often():
    codec, ones = RandomK(0.1), np.ones(1000, np.float32)
    picks = sum(codec.decode(codec.encode(ones, seed=seed), 1000) for seed in range(4000))
    assert picks.sum() == 400_000
    assert 300 < picks.min() < picks.max() < 500


@pytest.mark.parametrize(
    ("codec", "ratio"),
    [(OneBit(), 30), (TopK(0.01), 49), (RandomK(0.01), 99), (Dithering(7), 7.8), (MinMax(), 3.9)],
)
def test_sizes(codec, ratio):
    assert ratio < (4 << 20) / codec.size(1 << 20) < ratio * 1.03
    assert codec.decode(codec.encode(normal(0)), 0).shape == (0,)


@pytest.mark.parametrize("codec", ONE_OF_EACH, ids=repr)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_makes_all_nan(codec, bad):
    for kernel in _core.kernels():
        for place in (0, 700, 1029, slice(None)):
            x = normal(1030)
            x[place] = bad
            assert np.isnan(codec.decode(codec.encode(x, kernel=kernel), 1030)).all()


def test_any_real_floats_in_any_layout():
    x = np.round(normal(1200) * 8).reshape(30, 40)
    expected = MinMax().encode(x).tobytes()
    misaligned = np.frombuffer(b"-" + x.tobytes(), np.float32, offset=1)
    others = [x.astype(dtype) for dtype in ("float16", BFLOAT16, "float64", ">f4")]
    for other in (*others, np.asfortranarray(x), misaligned):
        assert MinMax().encode(other).tobytes() == expected


def test_bad_arrays_and_messages():
    x = normal(100)
    with pytest.raises(TypeError, match="only real floats can be compressed, but x is int32"):
        MinMax().encode(x.astype("int32"))
    with pytest.raises(ValueError, match="has 528 bytes, but this codec has 1048 for 600 values"):
        MinMax().decode(MinMax().encode(x), 600)
    with pytest.raises(ValueError, match="has the index 99, but there are 50 values"):
        TopK(1).decode(TopK(1).encode(np.arange(100.0)), 50)
    with pytest.raises(ValueError, match="shares memory"):
        TopK(1).encode(x, out=x.view(np.uint8)[:16])
    with pytest.raises(ValueError, match=r"under 2\^32 values"):
        OneBit().size(1 << 32)
    with pytest.raises(ValueError, match="cannot run the kernel 'abacus'"):
        OneBit().encode(x, kernel="abacus")


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        *((lambda k=k: Lossy.topk(k), ValueError, "k must") for k in (0, -1, 1.5, np.nan, np.inf)),
        (lambda: Lossy.randomk("1%"), TypeError, "k must be a number, not '1%'"),
        (lambda: Lossy.dithering(0), ValueError, "levels must be from 1 to 127, not 0"),
        (lambda: Lossy.dithering(2.5), TypeError, "levels must be an integer"),
        (lambda: Lossy.dithering(3, "log"), ValueError, "partition must be 'linear' or 'natural'"),
        (lambda: Lossy.dithering(3, norm="l1"), ValueError, "norm must be 'max' or 'l2'"),
        (lambda: Lossy.onebit("no"), TypeError, "scaled must be True or False"),
        (lambda: Lossy.minmax(momentum=1), ValueError, "momentum must be at least 0 and below 1"),
        (lambda: Lossy.minmax(min_bytes=-1), ValueError, "min_bytes must"),
        (lambda: Lossy.minmax(error_feedback="off"), TypeError, "error_feedback must"),
        (lambda: Lossy.randomk(1, seed=-1), ValueError, "seed must"),
    ],
)
def test_a_bad_option_is_named(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_error_feedback_is_on_for_the_biased_codecs():
    biased = [Lossy.onebit(), Lossy.topk(1), Lossy.randomk(1), Lossy.minmax()]
    assert all(compressor.method.error_feedback for compressor in biased)
    assert not Lossy.dithering(3).method.error_feedback
