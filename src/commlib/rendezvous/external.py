"""A meeting over a channel that something else has set up: MPI, or a PyTorch store."""

import hmac
import os
from collections.abc import Callable
from typing import Any

from commlib._util.text import name_ranks
from commlib.errors import CommError
from commlib.rendezvous import handshake, routes
from commlib.rendezvous.interface import Rendezvous, share
from commlib.settings import Settings


class ExternalRendezvous(Rendezvous):
    """Agrees on a secret and on addresses through `allgather`, whose owner it trusts."""

    def __init__(
        self, rank: int, size: int, allgather: Callable[[bytes], list[bytes]], settings: Settings
    ) -> None:
        self.rank = rank
        self.size = size
        self._allgather = allgather
        salt = {} if rank else {"salt": os.urandom(32).hex()}
        # With no secret set, the salt is the secret, and is as private as the channel.
        key = os.fsencode(settings.secret or "")
        self.secret = handshake.core_secret(key, bytes.fromhex(share(self, **salt)[0]["salt"]))
        _check(share(self, proof=hmac.new(self.secret, b"guest", "sha256").hexdigest()))
        self.address = routes.find_address(self, settings)

    def allgather(self, data: bytes) -> list[bytes]:
        return self._allgather(bytes(data))

    def close(self) -> None:
        """The channel is not ours to close."""


def _check(reports: list[Any]) -> None:
    """Raise the same error on every rank, so that none is left waiting."""
    if odd := [rank for rank, each in enumerate(reports) if each["proof"] != reports[0]["proof"]]:
        raise CommError(
            f"wrong secret: that of {name_ranks(odd)} is not rank 0's. Give every rank the same "
            "COMMLIB_SECRET, or none."
        )
