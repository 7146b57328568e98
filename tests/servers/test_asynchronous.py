"""The servers hold the weights, and no worker waits for another."""

import functools

import numpy as np
import pytest
from harness import BFLOAT16, assert_same
from serving import in_rank_order, servers

from commlib import MismatchError
from commlib.training import basics
from commlib.training.servers.weights import SharedWeights


@pytest.fixture
def unsynchronised(served):
    return functools.partial(served, asynchronous=True)


def test_each_step_is_added_once_to_rank_0s_weights(unsynchronised):
    @unsynchronised
    def _(rank):
        shared = SharedWeights("weights")
        start = [np.full((300, 500), 10.0 + rank, "float32"), np.ones((), BFLOAT16)]
        mine = shared.step(start, start)
        assert_same(mine[0], np.full((300, 500), 10, "float32"))
        basics.barrier()
        # The others are in a barrier meanwhile, so this rank cannot be waiting for them.
        mine = in_rank_order(rank, 3, lambda: shared.step(mine, [mine[0] + 2**rank, mine[1]]))
        assert_same(mine[0], np.full((300, 500), 10 + 2 ** (rank + 1) - 1, "float32"))
        for _ in range(10 * (rank + 1)):
            mine = shared.step(mine, [mine[0] + 1, mine[1]])
        basics.barrier()
        newest = shared.step(mine, mine)
        assert_same(newest[0], np.full((300, 500), 17 + 60, "float32"))
        assert_same(newest[1], np.ones((), BFLOAT16))


def test_other_shapes_are_named_on_every_rank(unsynchronised):
    @unsynchronised
    def _(rank):
        x = np.ones(4 + (rank == 1))
        with pytest.raises(MismatchError, match=r"(?s)weights 1.*float64\[4\].*float64\[5\]"):
            SharedWeights("weights").step([x], [x])


def test_the_others_go_on_when_rank_0_has_finished(new_job, tmp_path):
    def work(rank):
        from harness import wait_until

        with servers(asynchronous=True):
            shared, x = SharedWeights("weights"), np.zeros(50_000)
            shared.step([x], [x + 1])
            if rank:
                wait_until((tmp_path / "left").exists)
                return shared.step([x], [x + 1])[0].min()
        (tmp_path / "left").touch()

    assert new_job(2, "tcp").run(work, connect=False) == [None, 3]
