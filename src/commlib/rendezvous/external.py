"""Rendezvous through an allgather that another library provides: MPI, or a PyTorch store."""

import os
from collections.abc import Callable

from commlib._rpc import keys
from commlib._util.text import name_ranks
from commlib.errors import CommError
from commlib.rendezvous import routes
from commlib.rendezvous.interface import Rendezvous
from commlib.settings import Settings


class ExternalRendezvous(Rendezvous):
    """Agrees on a secret and on addresses through `allgather`, whose owner it trusts."""

    def __init__(
        self, rank: int, size: int, allgather: Callable[[bytes], list[bytes]], settings: Settings
    ) -> None:
        self.rank = rank
        self.size = size
        self._allgather = allgather
        # With no secret set, the salt is the secret, and is as private as that allgather.
        salt = allgather(b"" if rank else os.urandom(32))[0]
        self.secret = keys.derive(os.fsencode(settings.secret or ""), b"core", salt)
        proofs = allgather(keys.derive(self.secret, b"external"))
        # Every rank raises the same error, so that none is left waiting.
        if odd := [each for each, proof in enumerate(proofs) if proof != proofs[0]]:
            raise CommError(
                f"wrong secret: that of {name_ranks(odd)} is not rank 0's. Give every rank the "
                "same COMMLIB_SECRET, or none."
            )
        self.address = routes.find_address(self, settings)

    def allgather(self, data: bytes) -> list[bytes]:
        return self._allgather(bytes(data))

    def close(self) -> None:
        """The other library's resources stay open."""
