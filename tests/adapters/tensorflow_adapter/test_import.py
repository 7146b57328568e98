import subprocess
import sys

import pytest


@pytest.mark.parametrize("framework", ["tensorflow", "keras"])
@pytest.mark.parametrize(
    ("fake", "cause"),
    [
        ("None", "is not installed"),
        ("types.SimpleNamespace(__version__='2.1', __spec__=None)", "but found 2.1"),
    ],
)
def test_a_missing_or_old_framework_names_the_package(framework, fake, cause):
    code = f"import sys, types; sys.modules['{framework}'] = {fake}; import commlib.{framework}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=150)
    error = done.stderr.splitlines()[-1]
    assert error.startswith("ImportError")
    assert f"{cause}: run `conda install commlib-{framework}`" in error


def test_keras_has_both_of_its_names(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        import commlib.keras
        import commlib.tensorflow.keras as alias
        from commlib.tensorflow.keras.callbacks import MetricAverageCallback

        assert alias.DistributedOptimizer is commlib.keras.DistributedOptimizer
        assert MetricAverageCallback is commlib.keras.callbacks.MetricAverageCallback
        assert alias.rank() == rank
