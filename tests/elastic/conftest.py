"""Jobs in which ranks fail."""

import os
import signal
import sys

import cloudpickle
import pytest
from harness import DEADLINE

import commlib


def _die_if(condition):
    if condition:
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def die_if():
    """`die_if(condition)` kills the rank that calls it."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    return _die_if


@pytest.fixture
def survivors(new_job):
    """`@survivors(4, lost=[1])` runs a function of the rank, and gives the survivors' results."""

    def run(size, lost=(), transport="shm"):
        def call(fn):
            job = new_job(size, transport)
            job.start(fn, connect=False)
            return job.results(rank for rank in range(size) if rank not in lost)

        return call

    return run


@pytest.fixture
def launch(request):
    """`launch(fn, 3, min_np=2)` runs an elastic job here, which soon replaces a failed rank."""
    cloudpickle.register_pickle_by_value(request.module)

    def run(fn, size, env=None, **options):
        variables = {"COMMLIB_TIMEOUT": str(DEADLINE), "CUDA_VISIBLE_DEVICES": ""} | (env or {})
        options = {"cooldown_range": (0.1, 0.5), "elastic_timeout": DEADLINE} | options
        return commlib.run(fn, size, env=variables, **options)

    return run
