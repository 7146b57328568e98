"""What a job under Ray or Spark has in common with one under `commlib.run`."""

import functools
import os

import numpy as np
import pytest

import commlib

_NAMES = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "HOROVOD_")


def _functions():
    """They are local, so that they are pickled by value."""

    def variables():
        assert os.environ["MASTER_ADDR"]
        assert int(os.environ["MASTER_PORT"]) > 0
        with commlib.init() as comm:
            masters = comm.allgather_object([os.environ[f"MASTER_{x}"] for x in ("ADDR", "PORT")])
        assert masters[0] == masters[1]
        return {name: value for name, value in os.environ.items() if name.startswith(_NAMES)}

    def diverge():
        with commlib.init() as comm:
            comm.barrier()
            comm.allreduce(np.ones(4 + comm.rank, np.float32))

    return variables, diverge


def _observe(run):
    variables, diverge = _functions()
    found = run(variables)
    with pytest.raises(commlib.RankError, match="MismatchError") as caught:
        run(diverge)
    error = caught.value
    assert "in diverge" in error.traceback
    return found, type(error.__cause__), error.status, error.__notes__


@functools.cache
def _under_the_launcher():
    return _observe(lambda fn: commlib.run(fn, 2))


def assert_same_as_any_job(run):
    """`run(fn)` calls a function on two ranks of this host, and returns the results."""
    expected = _under_the_launcher()
    assert expected[0][1]["LOCAL_RANK"] == "1"
    assert "diverged at collective #2" in expected[-1][0]
    found = _observe(run)
    assert found == expected, f"{found} is not {expected}"
