"""What ranks do in the tests of this folder, over a stand-in port and over a real one."""

import os
import signal
import time

import numpy as np
import pytest
from harness import assert_same, assert_works, reduced, samples
from spawning import load_adjusted_time

from commlib import PeerLostError


def every_collective(comm, count):
    """Check each collective and a ring of sends, on `count` elements of four bytes."""
    inputs = samples(comm.size, count, "int32", count)
    x, last = inputs[comm.rank], comm.size - 1
    pieces = [np.array_split(each, comm.size)[comm.rank] for each in inputs]
    assert_same(comm.allreduce(x), reduced(inputs))
    assert_same(comm.reduce_scatter(x), reduced(pieces))
    assert_same(comm.broadcast(x.copy(), root=last), inputs[last])
    assert_same(comm.allgather(x), np.concatenate(inputs))
    assert_same(comm.scatter(x if comm.rank == 0 else None), pieces[0])
    assert_same(comm.ialltoall(x).wait(), np.concatenate(pieces))
    total, joined = comm.reduce(x, root=last), comm.gather(x, root=last)
    if comm.rank == last:
        assert_same(total, reduced(inputs))
        assert_same(joined, np.concatenate(inputs))
    sending = comm.isend(x, (comm.rank + 1) % comm.size)
    assert_same(comm.recv(np.empty_like(x), (comm.rank - 1) % comm.size), inputs[comm.rank - 1])
    sending.wait()


def kill_in_mid_call(job, victim):
    """Return the load-adjusted seconds that the survivors took to name `victim`."""

    def reduce_until_lost(comm):
        x = np.zeros(1_000_000, np.int32)
        with pytest.raises(PeerLostError) as caught:
            all(comm.allreduce(x, out=x) is x for _ in range(100_000))
        noticed = load_adjusted_time()
        x[:] = 7
        time.sleep(0.3)
        assert (x == 7).all()
        comm.close()
        return caught.value.ranks, noticed

    job.run(assert_works)
    job.start(reduce_until_lost)
    time.sleep(0.5)
    killed = load_adjusted_time()
    os.kill(job.pid(victim), signal.SIGKILL)
    results = job.results(set(range(job.size)) - {victim})
    assert [ranks for ranks, _ in results] == [[victim]] * (job.size - 1)
    return max(noticed for _, noticed in results) - killed
