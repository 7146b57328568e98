"""Autotuning finds the steps of a tape, which lasts for only one of them."""

import pytest
from tuning import tuned_settings


@pytest.mark.thorough
def test_a_choice_is_made(on_tf, mode):
    @on_tf
    def choices(tf, hvd, rank):
        weights = tf.Variable([1.0, 2.0])

        def gradient():
            with tf.GradientTape() as tape:
                loss = rank * tf.reduce_sum(weights)
            return hvd.DistributedGradientTape(tape).gradient(loss, [weights])[0]

        def train(steps):
            step = mode(tf, gradient)
            for _ in range(steps):
                assert step().numpy().tolist() == [1, 1]

        return tuned_settings(train)

    assert choices[0] == "COMMLIB_FUSION_THRESHOLD=8388608"
