"""Messages that are columns of a grid, and `sendrecv` when one of its two halves fails."""

import numpy as np
import pytest
from harness import assert_same, assert_works, sample
from interrupts import interrupt_when_blocked

import commlib
from commlib import ANY, CommError, MismatchError

# Inside the envelope, sent eagerly, the first that waits for an answer, and several chunks.
COUNTS = [100, 3000, 4097, 150_000]


@pytest.mark.parametrize("count", COUNTS)
def test_several_columns_are_under_way_at_once(on_ranks, count):
    """Later rounds use the staging memory that earlier ones have left."""

    @on_ranks(3)
    def _(comm):
        after, before = (comm.rank + 1) % 3, (comm.rank - 1) % 3
        for turn in range(3):
            mine, theirs = (sample((count, 4), "int64", r, turn) for r in (comm.rank, before))
            out = np.zeros((count, 8), "int64")
            requests = [comm.irecv(out[:, 2 * i], ANY, ANY) for i in range(3)]
            requests += [comm.isend(mine[:, i], after, i) for i in range(3)]
            commlib.wait_all(requests)
            comm.sendrecv(mine[:, 3], after, out[:, 6], before)
            assert_same(out[:, ::2], theirs)
            assert not out[:, 1::2].any()


@pytest.mark.parametrize("count", COUNTS)
def test_a_column_that_does_not_fit_is_dropped(on_ranks, count):
    @on_ranks(2)
    def _(comm):
        other = 1 - comm.rank
        x, out = sample((count, 2), "int64", comm.rank), np.zeros((count + 1, 2), "int64")
        with pytest.raises(MismatchError, match="dropped"):
            comm.sendrecv(x[:, 0], other, out[:, 0], other)
        comm.sendrecv(x[:, 1], other, out[1:, 1], other)
        assert_same(out[1:, 1], sample((count, 2), "int64", other)[:, 1])
        assert not out[:, 0].any()


@pytest.mark.parametrize("waits_for", ["send", "receive", "both"])
def test_ctrl_c_ends_a_sendrecv(new_job, waits_for):
    def prepare(comm):
        assert_works(comm)
        if comm.rank == 1 and waits_for == "send":
            comm.send(np.zeros(1), 0)

    def interrupted(comm):
        interrupt_when_blocked()
        with pytest.raises(KeyboardInterrupt):
            comm.sendrecv(np.zeros(1 if waits_for == "receive" else 1 << 20), 1, np.zeros(1), 1)
        with pytest.raises(CommError, match="interrupt"):
            comm.sendrecv(np.zeros(1), 0, np.zeros(1), 0)

    job = new_job(2)
    job.run(prepare)
    job.start(interrupted, [0])
    job.results([0])


def test_sendrecv_on_a_closed_communicator_raises():
    with commlib.init() as comm:
        pass
    with pytest.raises(CommError, match="closed"):
        comm.sendrecv(np.zeros(1), 0, np.zeros(1), 0)
