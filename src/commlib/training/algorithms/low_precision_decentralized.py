"""Decentralized SGD with compressed differences (Tang et al., 2018), on a ring."""

from dataclasses import dataclass

from commlib._util import checks
from commlib.training.algorithms.interface import Algorithm, Replica
from commlib.training.algorithms.peers import Peers
from commlib.training.compression import MinMax

_CODEC = MinMax()


@dataclass(frozen=True, kw_only=True)
class LowPrecisionDecentralized(Algorithm):
    """Averages with copies of the two neighbours' weights, and sends its change in 8 bits.

    A rank applies the rounded change to its own weights too, so that its neighbours' copies of
    them stay exact.

    Args:
        communication_interval: The number of steps from one exchange to the next.
    """

    communication_interval: int = 1

    def check(self, replica: Replica) -> None:
        self._check_option("communication_interval", checks.integer, 1)

    def start(self, replica: Replica, peers: Peers) -> None:
        # The first is this rank's own, as its neighbours know it. A 16-bit model would round it.
        weights = replica.weights()
        replica.scratch["copies"] = [weights, *peers.exchange(weights, _neighbours(peers))]

    def step(self, replica: Replica, peers: Peers) -> None:
        replica.update()
        if replica.steps % self.communication_interval:
            return
        copies = replica.scratch["copies"]
        mine = copies[0]
        # This rank's steps since the last exchange, plus the difference to the mean.
        change = (replica.weights() - mine) + (sum(copies) / len(copies) - mine)
        message = _CODEC.encode(change)
        messages = [message, *peers.exchange(message, _neighbours(peers))]
        for copy, each in zip(copies, messages, strict=True):
            copy += _CODEC.decode(each, copy.size)
        replica.set_weights(mine)


def _neighbours(peers: Peers) -> list[int]:
    return sorted({(peers.rank + side) % peers.size for side in (-1, 1)} - {peers.rank})
