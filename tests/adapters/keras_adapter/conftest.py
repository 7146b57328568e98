"""Two ranks for each of Keras's back ends, which tests share because importing takes seconds."""

import functools
import importlib.util
import os
import sys

import pytest


@pytest.fixture(scope="module", params=["tensorflow", "torch", "jax"])
def backend(request):
    for package in ("keras", request.param):
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")
    return request.param


@pytest.fixture(scope="module")
def on_keras(backend, tmp_path_factory):
    """`@on_keras` runs a function of `(keras, hvd, rank)` on each rank, and gives the results."""
    from harness import Job

    jobs = []

    def run(fn):
        @functools.wraps(fn)
        def on_rank(rank):
            os.environ.update(KERAS_BACKEND=backend, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
            os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # compiles sooner
            if backend != "tensorflow":
                sys.modules["tensorflow"] = None  # as if it were not installed
            import keras

            import commlib.keras as hvd

            hvd.init()
            return fn(keras, hvd, rank)

        if not jobs or jobs[-1].stopped:
            jobs.append(Job(2, tmp_path_factory.mktemp(backend)))
        jobs[-1].start(on_rank, connect=False)
        return jobs[-1].results()

    yield run
    for job in jobs:
        job.stop()
