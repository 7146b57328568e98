import importlib.util

import numpy as np
import pytest
from gpus import require_gpu, take_gpu


def check_collectives(tf, hvd, rank, size, device):
    """Cover what GpuOps does itself: scaling, fusing, Adasum and joined ranks."""
    ones = tf.ones((2 * size, 2))
    weight = tf.Variable(2.0)

    def run():
        with tf.GradientTape() as tape:
            loss = weight * rank
        group = [ones * rank, tf.cast(ones, tf.bfloat16), ones[0]]
        return [
            *hvd.grouped_allreduce(group, op=hvd.Sum, prescale_factor=4, postscale_factor=0.5),
            hvd.allreduce(ones, op=hvd.Adasum),
            hvd.broadcast(ones * rank, 1),
            hvd.allgather(ones),
            hvd.reducescatter(ones),
            hvd.alltoall(ones, [2] * size)[0],
            hvd.DistributedGradientTape(tape).gradient(loss, weight),
        ]

    expected = [size * (size - 1), 2 * size, 2 * size, 1, 1, 1, 1, 1, (size - 1) / 2]
    for results in (run(), tf.function(run, autograph=False)()):
        for result, value in zip(results, expected, strict=True):
            np.testing.assert_allclose(result.numpy().astype(float), value)
            assert device in result.device
    if rank == 0:
        assert hvd.allreduce(weight, op=hvd.Sum) == 2
    hvd.join()


def test_the_gpu_path_on_the_cpu(on_tf):
    @on_tf
    def _(tf, hvd, rank):
        from commlib.tensorflow import gpu

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gpu, "own_gpu_ops", lambda: gpu.GpuOps("CPU:0"))
            check_collectives(tf, hvd, rank, 3, "CPU")
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                assert session.run(hvd.allreduce(float(rank))) == 1


@pytest.mark.gpu
def test_the_gpu_path(new_job):
    require_gpu()
    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("tensorflow is not installed")

    def has_run(rank):
        import tensorflow as tf

        import commlib.tensorflow as hvd

        if not (gpus := tf.config.list_physical_devices("GPU")):
            return False
        tf.config.set_visible_devices(gpus[take_gpu(rank, 2, len(gpus))], "GPU")
        hvd.init()
        check_collectives(tf, hvd, rank, 2, "GPU")
        return True

    if not all(new_job(2).run(has_run, connect=False)):
        pytest.skip("TensorFlow sees no GPU")
