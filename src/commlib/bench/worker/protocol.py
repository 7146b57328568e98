"""What the benchmark asks of its ranks, and what they answer: lines of JSON on a socket."""

import json
from dataclasses import dataclass, field
from typing import Any

#: Seconds for a library to load and find its ranks, and again for it to close.
START_TIMEOUT = 120.0

#: Holds the `ConnectInfo`. Unlike an argument, a variable is hidden from other users.
VARIABLE = "COMMLIB_BENCH_CONNECT_INFO"

#: Each device, and the module that teaches PyTorch about it.
DEVICES = {"cpu": "torch", "cuda": "torch", "xpu": "torch", "npu": "torch_npu"}


class UnsupportedError(Exception):
    """The library lacks an operation or a type. Nothing was sent, so it can still be used."""


@dataclass(frozen=True)
class WorkerSpec:
    """One launch of one library."""

    #: A key of `libraries.LIBRARIES`, with the back end behind a colon for "torch".
    library: str
    dtype: str = "float32"
    device: str = "cpu"
    #: Selects another of the library's calls for the same operation.
    variant: str = ""
    #: Where the ranks of `torch.distributed` meet.
    store: str = "env://"
    #: The rank, size and local rank for `torch.distributed`, or None to take them from variables.
    place: list[int] | None = None
    #: As in `Plan`.
    host_time: bool = False
    share_gpus: bool = False


@dataclass(frozen=True)
class ConnectInfo:
    #: What a rank sends first. Nothing else is read from a connection that does not.
    token: str
    #: A Unix socket. Or else the ranks try each of `addresses`, at `port`.
    path: str = ""
    addresses: list[str] = field(default_factory=list)
    port: int = 0


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"
