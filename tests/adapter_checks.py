"""What every adapter must do alike. Each adapter's tests call these on their own ranks."""

import runpy
import sys
from unittest import mock

import numpy as np
import pytest

from commlib.training.casting import NoneCompressor


def check_push_pull(hvd, to_tensor, to_numpy):
    """The choice of a compressor, and which dtypes a cast changes."""
    kinds, rank, size = hvd.Compression, hvd.rank(), hvd.size()

    def push_pull(value, dtype, count=1, **options):
        result = to_numpy(hvd.push_pull(to_tensor(np.full(count, value, dtype)), **options))
        assert (result.dtype, result.shape) == (dtype, (count,))
        return np.unique(result).item()

    assert kinds.none is NoneCompressor
    assert push_pull(rank, "float32") == (size - 1) / 2
    # Only rank 0 has a value, so that no sum is rounded.
    for compression, dtype, value, expected in [
        (kinds.none, "float32", 1 + 2**-12, 1 + 2**-12),
        (kinds.fp16, "float32", 1 + 2**-12 + 2**-10, 1 + 2**-10),
        (kinds.bf16, "float32", 2.0**100 * (1 + 2**-10), 2.0**100),
        (kinds.bf16, "float16", 1 + 2**-10, 1 + 2**-10),
        (kinds.fp16, "int32", 70_001, 70_001),
    ]:
        given = 0 if rank else value
        assert push_pull(given, dtype, average=False, compression=compression) == expected

    # Unscaled signs come back as 1. A cast before them would overflow.
    hvd.declare("declared", byteps_compressor_type="onebit")
    large = {"value": 2.0**20, "dtype": "float32", "count": 30_000, "name": "declared"}
    assert push_pull(**large) == push_pull(**large, compression=kinds.fp16) == 1
    assert push_pull(**large, compression=kinds.onebit(scaled=True)) == pytest.approx(2**20)

    with pytest.raises(ValueError, match="push_pull needs a name"):
        push_pull(1, "float32", compression=kinds.onebit())
    with pytest.raises(TypeError, match="with its parentheses"):
        push_pull(1, "float32", compression=kinds.onebit)


def check_predivide_factor(distribute):
    """`distribute(**options)` makes one of the adapter's optimizers."""
    for factor in (0, -1, float("inf"), float("nan")):
        with pytest.raises(ValueError, match="gradient_predivide_factor must be positive"):
            distribute(gradient_predivide_factor=factor)


def import_compat_without_private_names(adapter):
    """Return the globals of a new copy of the adapter's `_compat.py`."""
    with mock.patch("pkgutil.resolve_name", side_effect=ImportError):
        return runpy.run_path(sys.modules[f"commlib.{adapter}._compat"].__file__)


def raises_for_moved_name(framework, name):
    version = sys.modules[framework].__version__.replace("+", r"\+")
    message = rf"{name}, which {framework} {version} does not have.* supports {framework} \d"
    return pytest.raises(ImportError, match=message)
