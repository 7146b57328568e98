"""The replica check, on NumPy arrays."""

import itertools
import os
import pickle

import numpy as np
import pytest
from harness import BFLOAT16

from commlib import CommError, DivergenceError
from commlib.training import basics, collectives
from commlib.training.replicas import ReplicaCheck

DTYPES = [np.dtype(each) for each in ("float16", BFLOAT16, "float32", "float64", "complex64")]


def weights(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def nudge(x, ulps):
    """Move each element away from zero by so many of its last bits."""
    bits = x.view(f"i{x.real.itemsize}")
    bits += np.asarray(ulps, bits.dtype)


def due_steps(check, steps):
    return [step for step in range(1, steps + 1) if check.count_step()]


def test_it_is_due_at_the_tenth_step_and_then_every_200(on_engine):
    assert on_engine(3)(lambda _: due_steps(ReplicaCheck(), 500)) == [[10, 210, 410]] * 3


def test_one_corrupted_element_is_named_on_every_rank(on_engine):
    @on_engine(3)
    def _(rank):
        for culprit, (dtype, change) in zip(
            itertools.cycle(range(3)), itertools.product(DTYPES, (0.5, -0.5, np.nan, -np.inf))
        ):
            x = weights((300, 1000), dtype).T
            if rank == culprit:
                x[777, 299] += change
            with pytest.raises(DivergenceError, match=r"'big': .*element \[777, 299\]") as caught:
                ReplicaCheck().compare([("small", weights(3)), ("big", x), ("none", weights(0))])
            error = pickle.loads(pickle.dumps(caught.value))
            assert (error.ranks, error.tensor) == ([culprit], "big")
            assert isinstance(error, CommError)

        x = weights(1000)
        x[5] += 0.001 * (rank == 2)
        with pytest.raises(DivergenceError, match=f"is {weights(1000)[5]:.7g} on ranks 0-1; "):
            ReplicaCheck().compare([("x", x)])


def test_weights_that_were_never_broadcast_or_are_in_another_order(on_engine):
    @on_engine(3)
    def _(rank):
        for dtype in DTYPES:
            named = [(name, weights(50, dtype, rank)) for name in "abc"]
            with pytest.raises(DivergenceError, match="'a' and 2 other tensors"):
                ReplicaCheck().compare(named)
        x = weights((4, 1023), np.float64)
        pair = np.where(np.arange(x.size) < 2, -1, 1).reshape(x.shape)
        for other in (x[::-1], x[:, ::-1], -x, x * pair):
            with pytest.raises(DivergenceError) as caught:
                ReplicaCheck().compare([("x", other if rank == 1 else x)])
            assert caught.value.ranks == [1]
        with pytest.raises(DivergenceError, match="it is 0 on rank 0; 1 on rank 1; 2 on rank 2"):
            ReplicaCheck().compare([("scalar", np.float32(rank))])


def test_rounding_may_add_up_but_hides_no_corruption(on_engine):
    @on_engine(3)
    def _(rank):
        for dtype, ulps, intervals in [("float32", 200, 50), ("float64", 200, 3), (BFLOAT16, 1, 9)]:
            check, x = ReplicaCheck(), weights(1000, dtype)
            for _ in range(intervals):
                nudge(x, ulps * rank)
                check.compare([("x", x)])
            # A newcomer has a copy of these weights, and no record of their drift.
            check = ReplicaCheck() if rank == 0 else check
            check.compare([("x", x)])
            x[3] -= (8 if dtype is BFLOAT16 else 0.1) * (rank == 1)
            for _ in range(2):
                with pytest.raises(DivergenceError, match=r"element \[3\]"):
                    check.compare([("x", x)])


def test_rounding_that_an_optimizer_amplifies_or_that_outlasts_the_weight(on_engine):
    @on_engine(3)
    def _(rank):
        check, x, bias = ReplicaCheck(), weights(1000), np.ones(1, np.float32)
        nudge(x, rank)
        nudge(bias, rank)
        x[:5] += 0.01 * rank
        check.compare([("x", x), ("bias", bias)])
        check.compare([("x", x), ("bias", 3 * (bias - 1))])


def test_values_that_are_not_finite_on_all_ranks_are_equal(on_engine):
    @on_engine(3)
    def _(rank):
        for dtype in DTYPES[:4]:
            x = np.array([np.nan, np.inf, -np.inf, 0, 1], dtype)
            if rank == 1:
                x[[0, 3]] = -x[[0, 3]]
            ReplicaCheck().compare([("x", x), ("denormal", np.float32(1e-40 * rank))])
            x[4] = 2 if rank == 2 else 1
            with pytest.raises(DivergenceError, match=r"\[4\] is 1 on ranks 0-1; 2 on rank 2"):
                ReplicaCheck().compare([("x", x)])


def test_ranks_that_have_joined_are_left_out_and_then_all_count_anew(on_engine):
    @on_engine(3)
    def _(rank):
        check = ReplicaCheck()
        if rank:
            assert due_steps(check, 15) == [10]
            check.compare([("x", weights(9))])
            with pytest.raises(DivergenceError, match=r"is -1 on rank 1; -2 on rank 2\."):
                check.compare([("x", np.float32(-rank))])
        collectives.join().wait()
        assert due_steps(check, 12) == [10]
        collectives.join().wait()  # in which nobody misses anything
        assert due_steps(check, 200) == [198]


def test_a_process_set_compares_its_own_ranks(on_engine):
    @on_engine(3)
    def _(rank):
        pair = basics.add_process_set([0, 2])
        check = ReplicaCheck(process_set=pair)
        assert due_steps(check, 10) == [10] * pair.included()
        check.compare([("x", weights(9, seed=rank % 2))])
        if pair.included():
            with pytest.raises(DivergenceError) as caught:
                check.compare([("x", weights(9, seed=rank))])
            assert caught.value.ranks == [2]
        basics.remove_process_set(pair)


def test_rank_0_can_turn_it_off_and_a_new_job_counts_anew(new_job):
    def count(rank):
        check, found = ReplicaCheck(), []
        for value in ("1", "1", "1" if rank else "0"):
            os.environ["COMMLIB_REPLICA_CHECK"] = value
            basics.init()
            found.append(due_steps(check, 15))
            basics.shutdown()
        return found

    assert new_job(2).run(count, connect=False) == [[[10], [10], []]] * 2
