"""What all adapters do alike, and the error for a private name that has moved."""

import adapter_checks
import numpy as np
import pytest


def test_push_pull_and_the_tapes_arguments(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        adapter_checks.check_push_pull(hvd, tf.constant, np.asarray)
        tape = tf.GradientTape()
        adapter_checks.check_predivide_factor(lambda **x: hvd.DistributedGradientTape(tape, **x))


def test_a_moved_name_breaks_only_its_own_feature(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        import keras

        compat = adapter_checks.import_compat_without_private_names("tensorflow")
        with adapter_checks.raises_for_moved_name("tensorflow", "_add_control_dependencies"):
            compat["orders_stateful_ops"](object())
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(keras.layers.BatchNormalization, "_moments")
            with adapter_checks.raises_for_moved_name("keras", "BatchNormalization._moments"):
                hvd.SyncBatchNormalization()
            assert hvd.allreduce(1.0, op=hvd.Sum) == 3
