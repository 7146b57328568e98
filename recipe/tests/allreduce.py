"""One rank of a packaged job: allreduce.py TRANSPORT."""

import sys

import numpy as np

import commlib

with commlib.init() as comm:
    assert (comm.size, comm.transport) == (2, sys.argv[1]), (comm.size, comm.transport)
    # One size that is sent inline with the first exchange, and one that is sent in pieces.
    for count in (3, 1 << 20):
        values = np.arange(count, dtype=np.float32)
        np.testing.assert_array_equal(comm.allreduce(values * (comm.rank + 1)), 3 * values)
    print(f"rank {comm.rank} summed arrays over {comm.transport}")
