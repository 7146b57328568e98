"""The description of an operation that a rank announces in a round, and its encoding."""

import marshal
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# A tensor's name within its group, its dtype, and its shape, with None where ranks may differ.
Spec = tuple[str, str, tuple[int | None, ...]]
# This version of marshal has no back-references, so equal values give equal bytes.
_FORMAT = 2
# The arguments of an allgather that needs as many rows from every rank.
EVEN_ROWS = (("rows", "even"),)


class Signature(NamedTuple):
    key: str  # matches it between ranks, and names it in messages
    priority: float
    # The ranks must agree on the rest.
    kind: str
    device: str
    arguments: tuple[tuple[str, Any], ...]
    specs: tuple[Spec, ...]

    def agrees_with(self, other: "Signature") -> bool:
        return self[2:] == other[2:]


def with_any_rows(specs: Sequence[Spec]) -> tuple[Spec, ...]:
    return tuple((name, dtype, (None, *shape[1:])) for name, dtype, shape in specs)


def comparable(by_rank: Mapping[int, Signature]) -> dict[int, Signature]:
    """Return what must agree. An allgather's rows must only if some rank has `EVEN_ROWS`."""
    result = dict(by_rank)
    gathers = {rank: each for rank, each in by_rank.items() if each.kind == "allgather"}
    is_even = any(each.arguments == EVEN_ROWS for each in gathers.values())
    for rank, each in gathers.items():
        specs = each.specs if is_even else with_any_rows(each.specs)
        result[rank] = each._replace(arguments=(), specs=specs)
    return result


def encode(signatures: list[Signature]) -> bytes:
    """Return one rank's part of a round."""
    body = marshal.dumps([tuple(signature) for signature in signatures], _FORMAT)
    return len(body).to_bytes(4, "little") + body


def around_key(signature: Signature) -> tuple[bytes, bytes]:
    """Return the parts of `encode([signature])` before and after the key, for compiled code.

    The whole is a length, the first part, the key's length, its UTF-8, and the second part. Each
    length has four bytes, the lowest first, and the first length counts all that follows it.
    """
    body = encode([signature._replace(key="")])[4:]
    start = len(marshal.dumps([("",)], _FORMAT)) - 4
    return body[:start], body[start + 4 :]


def decode(parts: bytes) -> Iterator[list[Signature]]:
    """Yield each rank's signatures from their joined parts."""
    start = 0
    while start < len(parts):
        end = start + 4 + int.from_bytes(parts[start : start + 4], "little")
        yield [Signature(*fields) for fields in marshal.loads(parts[start + 4 : end])]
        start = end
