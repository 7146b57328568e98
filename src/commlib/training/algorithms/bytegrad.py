"""ByteGrad: every rank steps by the mean of the gradients, whose values travel as bytes."""

from dataclasses import dataclass

from commlib.training.algorithms.interface import Algorithm, Replica
from commlib.training.algorithms.peers import Peers


@dataclass(frozen=True)
class ByteGrad(Algorithm):
    """Min-max rounding of each rank's gradients, and again of their mean."""

    keeps_weights_equal = True

    def step(self, replica: Replica, peers: Peers) -> None:
        replica.set_gradients(peers.mean_in_bytes(replica.gradients()))
        replica.update()

    def finish(self, replica: Replica, peers: Peers) -> None:
        """The ranks never part."""
