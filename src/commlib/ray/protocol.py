"""What the driver and the actors say to each other outside Ray, whose traffic others can read."""

from typing import Any, NamedTuple

from commlib._rpc import Message


class Handle(NamedTuple):
    """All that Ray carries of a value. The value itself is on the driver's `ActorServer`."""

    number: int
    references: list[Any]
    """The ObjectRefs and the actors' handles in it."""


class Part(Message):
    """In both directions: a part of the pickle that the next message of another kind is about."""

    data: bytes


class Get(Message):
    """From an actor. The answer is the value's parts, and then `Done`."""

    number: int


class Put(Message):
    """From an actor: keep this value for the driver. The answer is `Done`."""


class Log(Message):
    """From an actor: give this value to the callbacks. The answer is `Done`."""


class Done(Message):
    number: int = 0
    """After `Put`, that of the value."""
