"""ByteGrad: every rank steps by the mean of the gradients, which are sent in 8 bits."""

from dataclasses import dataclass

from commlib.training.algorithms.interface import Algorithm, Replica
from commlib.training.algorithms.peers import Peers


@dataclass(frozen=True)
class ByteGrad(Algorithm):
    """Averages the gradients, and sends each value as one byte.

    Each rank's gradients are rounded with the min-max codec, and so is their mean.
    """

    keeps_weights_equal = True

    def step(self, replica: Replica, peers: Peers) -> None:
        replica.set_gradients(peers.mean_in_bytes(replica.gradients()))
        replica.update()

    def finish(self, replica: Replica, peers: Peers) -> None:
        """Do nothing, since the weights are always equal."""
