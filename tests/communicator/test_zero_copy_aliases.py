"""Calls on mapped memory whose `out` overlaps the input."""

import numpy as np
import pytest
from harness import assert_same
from mapped_memory import direct_bytes

ROWS = 50_003


@pytest.mark.parametrize(("hosts", "size"), [("shm", 3), ("mixed", 5)])
@pytest.mark.parametrize("name", ["allgather", "gather"])
def test_only_the_gather_with_a_misplaced_input_is_staged(pool, hosts, size, name):
    @pool.on_ranks(hosts, size)
    def _(world):
        with world.split(0) as comm:
            x = comm.empty(size * ROWS, "int32")

            def direct_bytes_of_an_allreduce():
                before = direct_bytes()
                comm.allreduce(x, out=x)
                return comm.allreduce(direct_bytes() - before)

            usual = direct_bytes_of_an_allreduce()
            x[:] = comm.rank
            has_result = name == "allgather" or comm.rank == 0
            getattr(comm, name)(x[1 : 1 + ROWS], out=x if has_result else None)
            if has_result:
                assert_same(x, np.arange(size, dtype="int32").repeat(ROWS))
            assert direct_bytes_of_an_allreduce() == usual > 0
