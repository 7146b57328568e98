"""Asynchronous model averaging: the weights are averaged in the background, and no step waits."""

import math
import time
from dataclasses import dataclass

import numpy as np

from commlib._util import checks
from commlib.training.algorithms.interface import Algorithm, Replica
from commlib.training.algorithms.peers import Peers, Vector
from commlib.training.operation import Operation


@dataclass
class _Round:
    mean: Operation[Vector]  # the last element is the fraction of the ranks that still train
    sent: Vector | None  # None if the weights have been replaced since


@dataclass(frozen=True, kw_only=True)
class AsyncModelAverage(Algorithm):
    """Averages the weights in the background, so that no step waits for another rank.

    A rank sends a snapshot of its weights, and trains on. When the mean arrives, the rank adds the
    difference between the mean and its snapshot. So no step is lost, and the sum of the ranks'
    weights stays the same.

    Args:
        sync_interval_ms: The pause between the end of one averaging round and the next one's start.
        warmup_steps: The number of steps at the start in which gradients are averaged instead.
    """

    sync_interval_ms: float = 500
    warmup_steps: int = 0

    def check(self, replica: Replica) -> None:
        self._check_option("sync_interval_ms", checks.number, at_least=0, below=math.inf)
        self._check_option("warmup_steps", checks.integer, 0)

    def start(self, replica: Replica, peers: Peers) -> None:
        replica.scratch["due"] = 0.0
        if "round" in replica.scratch:
            replica.scratch["round"].sent = None

    def step(self, replica: Replica, peers: Peers) -> None:
        if replica.steps < self.warmup_steps:
            replica.set_gradients(peers.mean(replica.gradients()))
            replica.update()
            return
        replica.update()
        scratch = replica.scratch
        if "round" in scratch and scratch["round"].mean.done:
            self._end_round(replica)
        if "round" not in scratch and time.monotonic() >= scratch["due"]:
            self._begin_round(replica, peers, is_training=True)

    def finish(self, replica: Replica, peers: Peers) -> None:
        """Take part in the rounds of the ranks that still train, until there are none."""
        if "round" in replica.scratch:
            self._end_round(replica)
        is_anyone_training = True
        while is_anyone_training:
            self._begin_round(replica, peers, is_training=False)
            is_anyone_training = self._end_round(replica)

    def _begin_round(self, replica: Replica, peers: Peers, is_training: bool) -> None:
        weights = replica.weights()
        snapshot = np.append(weights, weights.dtype.type(is_training))
        replica.scratch["round"] = _Round(peers.start_mean(snapshot), snapshot[:-1])

    def _end_round(self, replica: Replica) -> bool:
        """Return whether any rank was still training."""
        ended = replica.scratch.pop("round")
        mean = ended.mean.wait()
        if ended.sent is not None:
            # In this order, a rank that has not stepped since gets exactly the mean.
            replica.set_weights(mean[:-1] + (replica.weights() - ended.sent))
        replica.scratch["due"] = time.monotonic() + self.sync_interval_ms / 1000
        return bool(mean[-1])
