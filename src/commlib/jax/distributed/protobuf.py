"""Reads and changes a protocol buffer by field number, and keeps the fields that it leaves."""

from collections.abc import Iterable
from typing import Self, TypeAlias

_Bytes: TypeAlias = bytes | memoryview
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Proto:
    """One message. A field that is absent reads as zero, or as empty."""

    def __init__(self, data: _Bytes = b"") -> None:
        self._fields: list[tuple[int, int, _Bytes]] = []
        view, at = memoryview(data), 0
        while at < len(view):
            key, start = read_varint(view, at)
            if (kind := key & 7) == _VARINT:
                _, at = read_varint(view, start)
            elif kind == _DELIMITED:
                size, start = read_varint(view, start)
                at = start + size
            else:
                at = start + _FIXED_SIZES[kind]
            self._fields.append((key >> 3, kind, view[start:at]))

    def __contains__(self, number: int) -> bool:
        return bool(self._values(number))

    def __bytes__(self) -> bytes:
        parts: list[_Bytes] = []
        for number, kind, value in self._fields:
            size = _varint(len(value)) if kind == _DELIMITED else b""
            parts += [_varint(number << 3 | kind), size, value]
        return b"".join(parts)

    def integers(self, number: int) -> list[int]:
        """Return a repeated field of integers that are not negative, packed or not."""
        found = []
        for value in self._values(number):
            at = 0
            while at < len(value):
                integer, at = read_varint(value, at)
                found.append(integer)
        return found

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    def text(self, number: int) -> str:
        return b"".join(self._values(number)).decode()

    def messages(self, number: int) -> "list[Proto]":
        return [Proto(value) for value in self._values(number)]

    def message(self, *path: int) -> "Proto":
        """Return a nested message, given the field's number at each level."""
        inner = self
        for number in path:
            inner = (inner.messages(number) or [Proto()])[-1]
        return inner

    def set(self, number: int, values: "Iterable[Proto | bytes]") -> Self:
        """Replace a field of messages or strings."""
        return self._replace(number, _DELIMITED, map(bytes, values))

    def set_integer(self, number: int, value: int) -> Self:
        return self._replace(number, _VARINT, [_varint(value)])

    def set_integers(self, number: int, values: Iterable[int]) -> Self:
        return self.set(number, [b"".join(map(_varint, values))])

    def _replace(self, number: int, kind: int, values: Iterable[bytes]) -> Self:
        new = [(number, kind, value) for value in values]
        kept = [field for field in self._fields if field[0] != number]
        self._fields = sorted([*kept, *new], key=lambda field: field[0])
        return self

    def _values(self, number: int) -> list[_Bytes]:
        return [value for found, _, value in self._fields if found == number]


def read_varint(data: _Bytes, at: int) -> tuple[int, int]:
    """Return the integer that starts at `at`, and where it ends."""
    value = shift = 0
    while True:
        byte = data[at]
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return value, at


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
