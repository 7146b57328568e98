"""The messages between the harness and its workers."""

from __future__ import annotations

import json
import os
from dataclasses import field
from typing import Any, NamedTuple

from ..._rpc import Endpoint, Message

#: Holds the `ConnectInfo`. An MPI launcher takes it to other hosts in clear.
VARIABLE = "COMMLIB_BENCH_CONNECT_INFO"
#: The program through which a worker reaches the harness across a network.
RELAY = "commlib.bench.relay"

#: The programs, for `ProgramSpec.program`.
COLLECTIVES = ".collectives.rank"
TRAINING = ".training.rank"
GENERATION = ".generation.rank"
SLOW_NETWORK = ".slow_network.rank"
TUNE = ".tune"

#: Each device, and the module that registers it with PyTorch.
DEVICES = {"cpu": "torch", "cuda": "torch", "xpu": "torch", "npu": "torch_npu"}

_BACKEND_TITLES = {"gloo": "Gloo", "nccl": "NCCL", "xccl": "XCCL", "hccl": "HCCL"}


class UnsupportedError(Exception):
    """The library lacks an operation or a type. Nothing was sent, so it can still be used."""


class ConnectInfo(NamedTuple):
    """Where the harness listens: on the Unix socket `path`, or else as the other fields say."""

    path: str = ""
    endpoints: tuple[Endpoint, ...] = ()
    #: The harness's, in hex.
    public_key: str = ""
    #: The harness's, which runs the `RELAY`.
    python: str = ""

    def to_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> ConnectInfo:
        path, endpoints, public_key, python = json.loads(text)
        return cls(path, tuple(Endpoint(*each) for each in endpoints), public_key, python)


class Connected(Message):
    """A worker's first message. Once all have sent it, each gets a `ProgramSpec`."""


class ProgramSpec(Message):
    """What a worker is to run."""

    #: The name of a module, which may be relative to this package.
    program: str
    #: A key of the program's `LIBRARIES`, with the back end behind a colon for "torch".
    library: str = ""
    device: str = "cpu"
    share_gpus: bool = False
    #: What the program needs to know of the setting.
    options: dict[str, Any] = field(default_factory=dict)
    #: The `init_method` for `torch.distributed`.
    store: str = "env://"
    #: The rank, size and local rank for `torch.distributed`, or nothing to read variables.
    place: tuple[int, ...] = ()

    def torch_place(self) -> tuple[int, ...]:
        variables = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
        return self.place or tuple(int(os.environ.get(name, 0)) for name in variables)


class WorkerCall(Message):
    """Names a method of the program's `Rank`, or is "version". A `WorkerReply` follows."""

    method: str
    arguments: dict[str, Any] = field(default_factory=dict)


class WorkerReply(Message):
    value: Any = None
    #: The message of an `UnsupportedError`, and that of any other exception.
    unsupported: str = ""
    error: str = ""


class Pause(Message):
    """Stop every thread until the next message."""


class Wake(Message):
    """For a worker that paused just after its call had arrived. It has no other effect."""


def backend_title(backend: str) -> str:
    return _BACKEND_TITLES.get(backend, f"torch:{backend}")
