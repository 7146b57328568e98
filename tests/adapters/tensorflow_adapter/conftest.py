"""Three ranks with TensorFlow, which all tests here share because importing it takes seconds."""

import functools
import importlib.util
import os

import pytest


@pytest.fixture(scope="package")
def on_tf(tmp_path_factory):
    """`@on_tf` runs a function of `(tf, hvd, rank)` on each rank, and gives the list of results."""
    from harness import Job

    if not importlib.util.find_spec("tensorflow"):
        pytest.skip("TensorFlow is not installed")
    jobs = []

    def run(fn):
        @functools.wraps(fn)
        def on_rank(rank):
            os.environ.update(KERAS_BACKEND="tensorflow", CUDA_VISIBLE_DEVICES="")
            import tensorflow as tf

            import commlib.tensorflow as hvd

            if not hvd.is_initialized():
                # With one thread, collectives that ran out of order would deadlock.
                tf.config.threading.set_inter_op_parallelism_threads(1)
                tf.config.threading.set_intra_op_parallelism_threads(1)
                hvd.init()
            return fn(tf, hvd, rank)

        if not jobs or jobs[-1].stopped:
            jobs.append(Job(3, tmp_path_factory.mktemp("ranks")))
        jobs[-1].start(on_rank, connect=False)
        return jobs[-1].results()

    yield run
    for job in jobs:
        job.stop()


@pytest.fixture(params=["eager", "graph"])
def mode(request):
    """`mode(tf, fn)` is `fn`, to be run eagerly or as a graph."""
    if request.param == "eager":
        return lambda tf, fn: fn
    return lambda tf, fn: tf.function(fn, autograph=False)
