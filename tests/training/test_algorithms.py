"""The algorithms with no framework, on four ranks. Each rank descends towards its own target."""

import os
import signal
import time

import numpy as np
import pytest

import commlib
from commlib.training import algorithms, basics
from commlib.training.algorithms.decentralized import partners
from commlib.training.algorithms.registry import BY_NAME
from commlib.training.algorithms.runner import AlgorithmRunner

LR, COUNT = 0.125, 50


def target(rank):
    return np.random.default_rng(rank).normal(size=COUNT).astype(np.float32)


class QuadraticModel(algorithms.Replica):
    optimizer_name = "Adam"

    def __init__(self, rank):
        super().__init__()
        self.x, self.target = np.zeros(COUNT, np.float32), target(rank)

    def backward(self):
        self.g = self.x - self.target

    def weights(self):
        return self.x.copy()

    def set_weights(self, weights):
        self.x = weights.copy()

    def gradients(self):
        return self.g.copy()

    def set_gradients(self, gradients):
        self.g = gradients.copy()

    def update(self):
        self.x = self.x - LR * self.g

    def groups(self):
        return [(slice(0, COUNT), {"lr": LR, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0})]

    def layout(self):
        return [("x", "float32", (COUNT,))]


def begin(algorithm, rank):
    model = QuadraticModel(rank)
    run = AlgorithmRunner(algorithm, model, basics.global_process_set, lambda _: None)

    def step():
        model.backward()
        run.step()

    return model, run, step


@pytest.fixture(scope="module")
def transport():
    return "mixed"


@pytest.mark.parametrize("size", range(1, 10))
def test_shifting_partners_are_mutual_and_reach_the_whole_other_half(size):
    half = (size + 1) // 2
    for rank in range(size):
        met = [(shift, other) for shift in range(half) for other in partners(rank, size, shift)]
        assert all(partners(other, size, shift) == [rank] for shift, other in met)
        others = range(half, size) if rank < half else range(half)
        assert sorted(other for _, other in met) == list(others)


@pytest.mark.parametrize(
    ("algorithm", "words"),
    [
        (algorithms.QAdam(warmup_steps=1.5), "warmup_steps of QAdam must be an integer"),
        (algorithms.LocalSGD(nesterov=1), "nesterov of LocalSGD must be True or False"),
        (algorithms.LocalSGD(outer_lr=np.inf), "outer_lr of LocalSGD must be positive and finite"),
    ],
)
def test_any_bad_option_is_a_value_error(algorithm, words):
    with pytest.raises(ValueError, match=words):
        algorithm.check(QuadraticModel(0))


def test_four_ranks_shift_their_partners(on_engine):
    @on_engine(4)
    def results(rank):
        model, _, step = begin(algorithms.Decentralized(peer_selection_mode="shift_one"), rank)
        for _ in range(5):
            step()
        return model.x

    x, targets = np.zeros((4, COUNT)), np.array([target(rank) for rank in range(4)])
    for step in range(5):
        x = (x + x[[3, 2, 1, 0] if step % 2 else [2, 3, 0, 1]]) / 2 - LR * (x - targets)
    np.testing.assert_allclose(results, x, atol=1e-6)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_copies_on_a_ring_stay_exact_and_the_weights_follow_the_unrounded_rule(on_engine, size):
    @on_engine(size)
    def results(rank):
        model, _, step = begin("low_precision_decentralized", rank)
        for _ in range(10):
            step()
        return model.x, model.scratch["copies"][1:]

    ring = {1: [[]], 2: [[1], [0]], 4: [[1, 3], [0, 2], [1, 3], [0, 2]]}[size]
    weights = np.array([x for x, _ in results])
    for (_, copies), neighbours in zip(results, ring, strict=True):
        np.testing.assert_array_equal(np.reshape(copies, (-1, COUNT)), weights[neighbours])
    x, targets = np.zeros((size, COUNT)), np.array([target(rank) for rank in range(size)])
    for _ in range(10):
        x = np.array([x[[r, *ring[r]]].mean(0) for r in range(size)]) - LR * (x - targets)
    np.testing.assert_allclose(weights, x, atol=0.01)


def test_asynchronous_ranks_wait_for_nobody_and_may_take_different_numbers_of_steps(on_engine):
    @on_engine(4)
    def results(rank):
        model, run, step = begin(algorithms.AsyncModelAverage(sync_interval_ms=0), rank)
        total = np.zeros(COUNT)
        for number in range(1 + 20 * rank):
            step()
            total -= LR * model.g
            if number == 0 and rank == 1:
                basics.barrier()  # it is stuck here until the others have made all their steps
        if rank != 1:
            basics.barrier()
        run.finish()
        return model.x, total

    weights, totals = zip(*results, strict=True)
    assert all(np.array_equal(each, weights[0]) for each in weights)
    # Whenever the rounds happened to end, each step of each rank is in the result once.
    np.testing.assert_allclose(weights[0], np.mean(totals, axis=0), atol=1e-4)


def test_a_round_in_flight_does_not_disturb_weights_that_were_restored(on_engine):
    @on_engine(4)
    def _(rank):
        model, run, step = begin(algorithms.AsyncModelAverage(sync_interval_ms=1e9), rank)
        step()
        model.scratch["round"].mean.wait()
        run.load(run.save())
        model.x[:] = 0
        step()
        np.testing.assert_array_equal(model.x, LR * target(rank))
        run.finish()


def test_ranks_that_are_out_of_step_get_an_error(on_engine):
    @on_engine(4)
    def _(rank):
        _, run, step = begin("decentralized", rank)
        step()
        if rank == 0:
            run.load(None)
        with pytest.raises(commlib.MismatchError, match=r"rank 0 +mean\(step=0\)(.|\n)*step=1"):
            step()


@pytest.mark.parametrize(
    ("choose", "problem"),
    [
        (lambda rank: [(rank + 1) % 4], "rank 0 has rank 1 as a partner, but not the reverse"),
        (lambda rank: [4] * (rank == 2), "rank 2 of 4 cannot have 4 as a partner"),
        (lambda rank: [rank], "rank 0 of 4 cannot have 0 as a partner"),
        (lambda rank: [rank ^ 1] * 2, "twice"),
    ],
)
def test_bad_partners_are_an_error_on_every_rank(on_engine, choose, problem):
    class Gossip(algorithms.Algorithm):
        def step(self, replica, peers):
            peers.exchange(replica.weights(), choose(peers.rank))

    @on_engine(4)
    def _(rank):
        with pytest.raises(ValueError, match=problem):
            begin(Gossip(), rank)[2]()
        basics.barrier()


# The other algorithms see a rank failure in the engine's own reduction of the gradients.
@pytest.mark.parametrize(
    "algorithm",
    [kind() for kind in BY_NAME.values() if not kind.averages_gradients]
    + [algorithms.Decentralized(peer_selection_mode="shift_one")],
    ids=repr,
)
def test_a_rank_failure(new_job, algorithm):
    def train(rank):
        basics.init()
        _, _, step = begin(algorithm, rank)

        def go_on():
            step()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            deadline = time.monotonic() + 100
            while time.monotonic() < deadline:
                step()

        with pytest.raises(commlib.PeerLostError, match="rank 1") as caught:
            go_on()
        return caught.value.ranks

    job = new_job(4)
    job.start(train, connect=False)
    assert job.results([0, 2, 3]) == [[1]] * 3
