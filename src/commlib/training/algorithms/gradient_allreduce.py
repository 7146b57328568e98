"""Synchronous data parallelism: every rank steps by the mean of the gradients."""

from dataclasses import dataclass

from commlib.training.algorithms.interface import Algorithm, Replica
from commlib.training.algorithms.peers import Peers


@dataclass(frozen=True)
class GradientAllReduce(Algorithm):
    """What an optimizer does when it is given no algorithm."""

    averages_gradients = True
    keeps_weights_equal = True

    def step(self, replica: Replica, peers: Peers) -> None:
        replica.update()

    def finish(self, replica: Replica, peers: Peers) -> None:
        """The ranks never part."""
