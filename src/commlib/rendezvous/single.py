"""The rendezvous of a job that has one rank."""

import os

from commlib.rendezvous.interface import Rendezvous
from commlib.rendezvous.network import LOOPBACK


class SingleRank(Rendezvous):
    """A process on its own, which needs no socket and no key file."""

    def __init__(self) -> None:
        self.rank = 0
        self.size = 1
        self.secret = os.urandom(32)
        self.address = LOOPBACK

    def allgather(self, data: bytes) -> list[bytes]:
        return [bytes(data)]

    def close(self) -> None:
        """There is nothing to release."""
