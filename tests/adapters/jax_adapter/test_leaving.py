"""Signals during compiled collectives, and leaving a job while some are queued."""

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
from spawning import COMMLIB

from commlib import CommError
from commlib.training import basics

jax = pytest.importorskip("jax")
hvd = importlib.import_module("commlib.jax")
jnp = jax.numpy


@contextlib.contextmanager
def interrupted_by(error):
    def handler(*_):
        raise error

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    with pytest.raises(type(error)) as info:
        yield
    assert info.value is error


def queue_a_sum():
    late = jax.jit(lambda x: jnp.linalg.matrix_power(x, 99)[0, 0])
    total, x = jax.jit(lambda x: hvd.allreduce(x, hvd.Sum)), jnp.eye(400)
    total(late(x)).block_until_ready()
    return lambda: total(late(x))


def test_a_signals_exception_is_raised_as_it_is(start_jax, new_job):
    job = new_job(2)

    def interrupt(rank, error, way):
        # An average of integers runs in a callback.
        x = jnp.ones((), int if way == "callback" else float).block_until_ready()
        mean = jax.jit(hvd.allreduce).lower(x).compile()
        for _ in range(0 if way == "first call" else 3):
            mean(x).block_until_ready()
        call = queue_a_sum() if way == "queued" else lambda: mean(x).block_until_ready()
        hvd.barrier()
        if rank == 0:
            with interrupted_by(error):
                call()
                hvd.barrier()

    def leave(rank):
        with pytest.raises((CommError, TimeoutError)):  # the engine repeats an ordinary exception
            hvd.barrier()
        hvd.shutdown()

    for error, way in [
        (KeyboardInterrupt(), "first call"),
        (KeyboardInterrupt(), "later call"),
        (SystemExit(0), "later call"),
        (TimeoutError(), "later call"),
        (SystemExit(0), "callback"),
        (KeyboardInterrupt(), "queued"),
    ]:
        job.run(start_jax, connect=False)
        job.run(lambda rank, error=error, way=way: interrupt(rank, error, way), connect=False)
        job.run(leave, connect=False)


@pytest.mark.parametrize("start_jax", ["cpu"], indirect=True)
def test_a_signal_that_is_pending_as_the_handler_enters_python(start_jax, new_job):
    job = new_job(1)
    job.run(start_jax, connect=False)

    def body(rank):
        native = importlib.import_module("commlib.jax.native")
        mean = jax.jit(hvd.allreduce).lower(1.0).compile()
        # The first call that the function makes, which is outside its `try`.
        raising = mock.patch.object(native._xla_ffi, "failure", side_effect=KeyboardInterrupt)
        with raising, pytest.raises(KeyboardInterrupt):
            mean(1.0).block_until_ready()
        with pytest.raises(CommError, match="an interrupt broke the job"):
            hvd.barrier()

    job.run(body, connect=False)


def test_a_failure_after_shutdown_ends_with_the_next_init(start_jax, new_job):
    job = new_job(2)
    job.run(start_jax, connect=False)

    def body(rank):
        total = jax.jit(lambda x: hvd.allreduce(x, hvd.Sum))
        for init in (hvd.init, basics.init):  # Keras's adapter has the second
            assert total(1.0) == 2
            hvd.shutdown()
            with pytest.raises(jax.errors.JaxRuntimeError, match="init"):
                total(1.0).block_until_ready()
            init()
        assert total(1.0) == 2

    job.run(body, connect=False)


PROGRAM = """
import os, signal, sys, threading, time
import jax, jax.numpy as jnp
import commlib.jax as hvd

hvd.init()
late = jax.jit(lambda x: jnp.linalg.matrix_power(x, 99)[0, 0])
total, x = jax.jit(hvd.allreduce), jnp.eye(400)
total(late(x)).block_until_ready()
if hvd.rank():
    time.sleep(100)
result = total(late(x))
if sys.argv[1] == "raise":
    time.sleep(0.5)
    raise ZeroDivisionError
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    result.block_until_ready()
finally:
    if sys.argv[1] == "shutdown":
        hvd.shutdown()
"""


@pytest.mark.parametrize("way", ["raise", "interrupt", "shutdown"])
def test_an_exception_ends_the_process_while_a_collective_is_queued(way):
    program = [sys.executable, "-c", PROGRAM, way]
    command = [*COMMLIB, "run", "-n", "2", *program]
    env, start = os.environ | {"JAX_PLATFORMS": "cpu"}, time.monotonic()
    result = subprocess.run(command, env=env, text=True, timeout=170, capture_output=True)
    assert time.monotonic() - start < 90
    assert ("ZeroDivisionError" if way == "raise" else "KeyboardInterrupt") in result.stderr
    assert "Fatal" not in result.stderr
