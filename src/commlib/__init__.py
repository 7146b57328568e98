"""Move and sum tensors between the processes of a training job.

    with commlib.init() as comm:
        total = comm.allreduce(x)

The names in `__all__` are the public API.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from commlib._core import ANY, Request, version
from commlib.errors import (
    CancelledError,
    CommError,
    CommTimeoutError,
    DivergenceError,
    ExcludedError,
    MismatchError,
    PeerLostError,
    StillPendingError,
)

if TYPE_CHECKING:
    from commlib.communicator import Communicator, MessageInfo, init, wait_all, wait_any
    from commlib.launch import RankError, run

__all__ = [
    "ANY",
    "CancelledError",
    "CommError",
    "CommTimeoutError",
    "Communicator",
    "DivergenceError",
    "ExcludedError",
    "MessageInfo",
    "MismatchError",
    "PeerLostError",
    "RankError",
    "Request",
    "StillPendingError",
    "init",
    "run",
    "wait_all",
    "wait_any",
]
__version__ = version()
del version

# Loaded on first use: the launcher has no need of NumPy, nor a rank of the launcher.
_HOMES = {
    "Communicator": "communicator",
    "MessageInfo": "communicator",
    "init": "communicator",
    "wait_all": "communicator",
    "wait_any": "communicator",
    "RankError": "launch",
    "run": "launch",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> Any:
        if name in ("launch", "status"):
            return import_module(f"commlib.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Kept, since a loop may look `commlib.wait_any` up for each message.
        value = globals()[name] = getattr(import_module(f"commlib.{_HOMES[name]}"), name)
        return value
