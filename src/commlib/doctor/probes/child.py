"""The program of a child process: it makes one call, and announces each step before taking it."""

import math
import os
import resource
import sys
from importlib import import_module
from typing import Any

from commlib._rpc import Channel, Message
from commlib._util.deadline import Deadline

_channel: Channel | None = None


class ProbeCall(Message):
    """The answer is the message that the function returns, or else `ProbeRaised`."""

    module: str
    function: str
    arguments: list[Any]


class ProbeStep(Message):
    doing: str


class ProbeRaised(Message):
    error: str


class ProbeError(Exception):
    """Its message is all that the user needs."""


def step(doing: str) -> None:
    """Say what comes next, as the subject of a sentence such as "... crashed with SIGSEGV"."""
    _send(ProbeStep(doing))


def main() -> None:
    global _channel
    # The pipes move off stdin and stdout, since libraries print what they like.
    _channel = Channel((os.dup(0), os.dup(1)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _channel.greet()
    call = _channel.expect(ProbeCall, Deadline(math.inf))
    # A crash is an expected answer here, and must leave no core file in the user's folder.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        _send(getattr(import_module(call.module), call.function)(*call.arguments))
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        print(*lines[1:], sep="\n", file=sys.stderr, flush=True)
        name = "" if isinstance(error, ProbeError) else f"{type(error).__name__}: "
        _send(ProbeRaised(name + lines[0]))
    # The exit handlers of drivers and frameworks take seconds, and may hang.
    os._exit(0)


def _send(message: Message) -> None:
    if _channel is not None:
        _channel.send(message)
        _channel.drain(Deadline(math.inf))  # The doctor ends this process at its own deadline.
