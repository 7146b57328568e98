"""Decentralized SGD (Lian et al., 2017): ranks average their weights, and not their gradients."""

from dataclasses import dataclass

from commlib._util import checks
from commlib.training.algorithms.interface import Algorithm, Replica
from commlib.training.algorithms.peers import Peers


@dataclass(frozen=True, kw_only=True)
class Decentralized(Algorithm):
    """Averages the weights with other ranks, and then steps by this rank's own gradient.

    Args:
        peer_selection_mode: "all" to average with all ranks, or "shift_one" to average with one
            partner, which changes with each exchange.
        communication_interval: The number of steps from one exchange to the next.
    """

    peer_selection_mode: str = "all"
    communication_interval: int = 1

    def check(self, replica: Replica) -> None:
        self._check_option("peer_selection_mode", checks.one_of, "all", "shift_one")
        self._check_option("communication_interval", checks.integer, 1)

    def step(self, replica: Replica, peers: Peers) -> None:
        shift, rest = divmod(replica.steps, self.communication_interval)
        if not rest:
            weights = replica.weights()
            if self.peer_selection_mode == "all":
                replica.set_weights(peers.mean(weights))
            elif theirs := peers.exchange(weights, partners(peers.rank, peers.size, shift)):
                replica.set_weights((weights + theirs[0]) / 2)
        replica.update()


def partners(rank: int, size: int, shift: int) -> list[int]:
    """Pair the lower half of the ranks with the upper, rotated by `shift`. One may be left out."""
    half = (size + 1) // 2
    partner = half + (rank + shift) % half if rank < half else (rank - shift) % half
    return [partner] if partner < size else []
