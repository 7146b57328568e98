"""Making ranks fail, and what the survivors do to go on."""

import os
import signal
import time

import numpy as np
import pytest
from harness import DEADLINE, assert_works, wait_until
from spawning import state_of

from commlib import ExcludedError, PeerLostError


def freeze(job, *ranks):
    for rank in ranks:
        os.kill(job.pid(rank), signal.SIGSTOP)
    wait_until(lambda: all(state_of(job.pid(rank)) == "T" for rank in ranks))


def keep_reducing(comm, count):
    end = time.monotonic() + DEADLINE / 2
    while time.monotonic() < end:
        assert (comm.allreduce(np.ones(count, np.int32)) == comm.size).all()


def shrink_after_failure(comm, count=1000):
    with pytest.raises(PeerLostError):
        keep_reducing(comm, count)
    return comm.shrink()


def shrink_until(comm, size):
    """Shrink after each rank failure until `size` ranks are left, and return every membership."""
    series = [comm.members]
    while comm.size > size:
        comm = shrink_after_failure(comm)
        series.append(comm.members)
    assert_works(comm)
    return series


def expect_exclusion(comm):
    with pytest.raises(ExcludedError) as caught:
        shrink_after_failure(comm)
    return caught.value.ranks, str(caught.value)
