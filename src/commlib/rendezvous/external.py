"""Rendezvous through an allgather that another library provides: MPI, or a PyTorch store."""

from collections.abc import Callable

from commlib.rendezvous import routes
from commlib.rendezvous.interface import Rendezvous
from commlib.settings import Settings


class ExternalRendezvous(Rendezvous):
    """Agrees on addresses through `allgather`, whose results nobody else can alter."""

    def __init__(
        self,
        rank: int,
        size: int,
        allgather: Callable[[bytes], list[bytes]],
        secret: bytes,
        settings: Settings,
    ) -> None:
        self.rank = rank
        self.size = size
        self._allgather = allgather
        self.secret = secret
        self.address = routes.find_address(self, settings)

    def allgather(self, data: bytes) -> list[bytes]:
        return self._allgather(bytes(data))

    def close(self) -> None:
        """The other library's resources stay open."""
