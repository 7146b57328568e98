"""The commands that a worker sends to a server, ahead of the pieces."""

import enum
import marshal
from typing import Any

import numpy as np

from commlib import Request
from commlib.communicator import Communicator
from commlib.communicator.privacy import PrivateCalls


class Tag(enum.IntEnum):
    """Messages with one tag keep their order, so a piece needs no header."""

    COLLECTIVE = 0  # rank 0's commands, and all workers' pieces for them
    WORKER = 1  # one worker's steps in the asynchronous mode, and its LEAVE
    UNUSED = 2  # never sent, so a receive on it ends only with a failure


class Opcode(enum.StrEnum):
    SUM = "sum"
    SUM_ENCODED = "sum_encoded"
    STORE = "store"
    ADD = "add"
    LEAVE = "leave"


def send_command(
    world: Communicator, server: int, tag: Tag, opcode: Opcode, *arguments: Any
) -> list[Request[Any]]:
    body = np.frombuffer(marshal.dumps((opcode.value, arguments)), np.uint8)
    with PrivateCalls(world):
        return [
            world.isend(np.array(body.size, np.int64), server, tag),
            world.isend(body, server, tag),
        ]


def receive_command(world: Communicator, worker: int, tag: Tag) -> tuple[Opcode, tuple[Any, ...]]:
    with PrivateCalls(world):
        length = world.recv(np.empty((), np.int64), worker, tag)
        body = world.recv(np.empty(int(length), np.uint8), worker, tag)
    opcode, arguments = marshal.loads(body.data)
    return Opcode(opcode), arguments
