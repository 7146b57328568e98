"""Typed messages, and their encoding.

An encoded message is a header with two lengths, a JSON text, and the raw contents of its `bytes`
fields. In the text, every object has one key, which names a type:

    {"rendezvous.protocol.Part": [{"bytes": [0, 16]}]}

Nothing is unpickled, and only classes that the receiver has declared are constructed.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
import struct
import types
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal

HEADER = struct.Struct("!II")
MAX_SIZE = 64 << 20
"""The most bytes in one message. Send a larger value as several messages."""

_UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
_JSON_SCALARS = (int, str, bool, float, type(None))
_to_json = json.JSONEncoder(separators=(",", ":")).encode
_classes: dict[str, type[Message]] = {}


class ProtocolError(ConnectionError):
    """The peer sent something that the protocol does not allow."""


if TYPE_CHECKING:
    from typing import dataclass_transform
else:  # It is new in Python 3.11.

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(frozen_default=True)
class Message:
    """Each subclass becomes a frozen dataclass that a `Channel` can carry.

    The receiver checks every field against its annotation. That may be None, bool, int, float, str,
    bytes, range, an enum, a `Literal`, a dataclass, a `NamedTuple`, or a list, tuple, dict or union
    of those. `Any` allows what JSON has, and bytes.

    Declare messages in a module that both ends import, and not in a script's `__main__`.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True)(cls)
        _classes[_name(cls)] = cls


def encode(message: Message) -> bytes:
    """Return the message as bytes. One that is longer than `MAX_SIZE` raises ValueError."""
    blob = bytearray()
    text = _to_json(_flatten(message, blob)).encode()
    if len(text) + len(blob) > MAX_SIZE:
        raise ValueError(f"a control message is limited to {MAX_SIZE} bytes")
    return b"".join((HEADER.pack(len(text), len(blob)), text, blob))


def encoded_size(header: bytes | bytearray) -> int:
    """Return the length of the message that starts with `header`."""
    size: int = sum(HEADER.unpack_from(header))
    if size > MAX_SIZE:
        raise ProtocolError("the peer sent a message that is too long")
    return HEADER.size + size


def decode(data: bytes) -> Message:
    """Undo `encode`. Anything that it cannot have written raises ProtocolError."""
    if len(data) < HEADER.size or len(data) != encoded_size(data):
        raise ProtocolError("the peer sent a message whose length is wrong")
    middle = HEADER.size + HEADER.unpack_from(data)[0]
    try:
        value = json.loads(data[HEADER.size : middle])
        message: Message = _build(Message, value, memoryview(data)[middle:])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"the peer sent a malformed message: {error}") from None
    return message


def _name(cls: type) -> str:
    # The top package's name is left out, since a benchmark's worker has another for it.
    return f"{cls.__module__.partition('.')[2]}.{cls.__qualname__}"


@functools.cache
def _fields(cls: type) -> dict[str, Any] | None:
    """Return the annotations of a dataclass or a NamedTuple, or None for any other class."""
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls) if field.init]
    elif issubclass(cls, tuple) and hasattr(cls, "_fields"):
        names = list(cls._fields)
    else:
        return None
    hints = typing.get_type_hints(cls)
    return {name: hints[name] for name in names}


def _flatten(value: Any, blob: bytearray) -> Any:
    cls: type = type(value)
    if cls in _JSON_SCALARS:
        return value
    if isinstance(value, enum.Enum):
        return {_name(cls): value.name}
    if isinstance(value, str):
        return value
    if isinstance(value, (bytes, bytearray, memoryview)):
        start = len(blob)
        blob += value
        return {"bytes": [start, len(blob)]}
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if (fields := _fields(cls)) is not None:
        return {_name(cls): [_flatten(getattr(value, name), blob) for name in fields]}
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {"dict": [_flatten(item, blob) for item in value.items()]}
    if isinstance(value, Sequence):
        return [_flatten(item, blob) for item in value]
    raise TypeError(f"a control message cannot hold a {cls.__name__}")


def _build(wanted: Any, value: Any, blob: memoryview) -> Any:
    """Return the `wanted` type's value for what `_flatten` made of it."""
    if wanted is type(value) and wanted in _JSON_SCALARS:
        return value
    origin, arguments = typing.get_origin(wanted) or wanted, typing.get_args(wanted)
    if origin in _UNIONS:
        # Float comes last, since it also takes an int.
        for choice in sorted(arguments, key=lambda choice: choice is float):
            with suppress(TypeError):
                return _build(choice, value, blob)
    elif isinstance(value, dict):
        ((tag, content),) = value.items()
        return _build_tagged(origin, arguments, tag, content, blob)
    elif isinstance(value, list):
        if origin is tuple and arguments and arguments[-1] is not ...:
            if len(arguments) == len(value):
                return tuple(_build(*pair, blob) for pair in zip(arguments, value))
        elif origin in (list, tuple, Sequence, Any):
            items = [_build(arguments[0] if arguments else Any, item, blob) for item in value]
            return tuple(items) if origin is tuple else items
    elif origin in (Any, type(value)) or (origin is Literal and value in arguments):
        return value
    elif origin is float and type(value) is int:
        return float(value)
    raise TypeError(f"expected {wanted}, not {type(value).__name__}")


def _build_tagged(
    wanted: Any, arguments: tuple[Any, ...], tag: str, content: Any, blob: memoryview
) -> Any:
    if tag == "bytes" and wanted in (bytes, Any):
        start, end = content
        if not 0 <= start <= end <= len(blob):
            raise ValueError("a field lies outside the message")
        return bytes(blob[start:end])
    if tag == "range" and wanted is range:
        return range(*content)
    if tag == "dict" and wanted in (dict, Mapping, Any):
        pair = types.GenericAlias(tuple, arguments or (Any, Any))
        return dict(_build(pair, item, blob) for item in content)
    cls = _classes.get(tag, wanted)
    if isinstance(wanted, type) and issubclass(cls, wanted) and tag == _name(cls):
        if issubclass(cls, enum.Enum):
            return cls[content]
        if (fields := _fields(cls)) is not None and len(fields) == len(content):
            pairs = zip(fields.items(), content)
            return cls(**{name: _build(hint, item, blob) for (name, hint), item in pairs})
    raise TypeError(f"expected {wanted}, not {tag}")
