"""Reaching the store that torchrun serves on MASTER_PORT."""

import socket
from collections.abc import Sequence
from datetime import timedelta

from commlib._rpc import Endpoint
from commlib.errors import CommError
from commlib.rendezvous.store import Store
from commlib.settings import Settings

# The store is up before any rank starts, and no request of ours waits in it.
_LONGEST_REQUEST = 60.0


def connect(endpoints: Sequence[Endpoint], settings: Settings) -> Store:
    """Return a client of the store at the first of `endpoints` that answers."""
    seconds = min(settings.timeout, _LONGEST_REQUEST)
    endpoint = _first_open(endpoints, seconds)
    try:
        from torch.distributed import PrefixStore, TCPStore
    except ImportError as error:
        raise ImportError(
            "torchrun started this process, and its store needs PyTorch: install pytorch "
            "(conda) or torch (pip) for this Python too, or use commlib run"
        ) from error
    try:
        client = TCPStore(*endpoint, is_master=False, timeout=timedelta(seconds=seconds))
    except RuntimeError as error:
        raise CommError(f"torchrun's store at {endpoint} did not answer: {error}") from error
    store: Store = PrefixStore("commlib.init", client)
    return store


def _first_open(endpoints: Sequence[Endpoint], seconds: float) -> Endpoint:
    # PyTorch's client would retry a closed port for minutes, and ignore Ctrl-C.
    outcomes = []
    for endpoint in endpoints:
        try:
            socket.create_connection(endpoint, seconds).close()
        except OSError as error:
            outcomes.append(f"{endpoint}: {error.strerror or error}")
        else:
            return endpoint
    raise CommError(
        f"torchrun started this process, but its store is gone ({'; '.join(outcomes)}). "
        "If this process is not one of its ranks, unset TORCHELASTIC_RUN_ID."
    )
