"""What all adapters do alike, and the error for a private name that has moved."""

import sys

import adapter_checks
import numpy as np
import pytest

pytest.importorskip("optax")


def test_push_pull(on_jax):
    @on_jax
    def _(rank):
        import jax

        import commlib.jax as hvd

        adapter_checks.check_push_pull(hvd, jax.numpy.asarray, np.asarray)


def test_a_cast_takes_every_leaf_that_allreduce_takes(on_jax):
    @on_jax
    def _(rank):
        import jax

        import commlib.jax as hvd

        tree = {"number": float(rank), "of an integer": np.zeros(2, jax.dtypes.float0)}
        fp16 = hvd.Compression.fp16
        updates, _ = hvd.allreduce_gradients(compression=fp16).update(tree, ())
        for result in updates, hvd.push_pull(tree, compression=fp16):
            assert (result["number"], result["number"].dtype) == (1, np.float32)
            assert result["of an integer"].dtype == jax.dtypes.float0


def test_a_moved_name_breaks_only_its_own_feature(on_jax):
    @on_jax
    def _(rank):
        import commlib.jax as hvd

        compat = adapter_checks.import_compat_without_private_names("jax")
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "jax._src.core", None)
            patch.setitem(sys.modules, "jax._src.effects", None)
            with adapter_checks.raises_for_moved_name("jax", "jax._src.effects.Effect"):
                compat["new_ordered_effect"]()
            with adapter_checks.raises_for_moved_name("jax", "trace_state_clean"):
                hvd.allreduce_gradients()
            assert hvd.allreduce(1.0, hvd.Sum) == 3
