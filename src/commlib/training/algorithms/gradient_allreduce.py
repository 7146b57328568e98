"""Synchronous data parallelism: every rank steps by the mean of the gradients."""

from dataclasses import dataclass

from commlib.training.algorithms.interface import Algorithm, Replica
from commlib.training.algorithms.peers import Peers


@dataclass(frozen=True)
class GradientAllReduce(Algorithm):
    """Steps by the mean of the ranks' gradients, as an optimizer with no algorithm does."""

    averages_gradients = True
    keeps_weights_equal = True

    def step(self, replica: Replica, peers: Peers) -> None:
        replica.update()

    def finish(self, replica: Replica, peers: Peers) -> None:
        """Do nothing, since the weights are always equal."""
