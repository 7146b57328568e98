"""Cutting a tensor into the pieces that are sent. Workers and servers compute the same cuts."""

import bisect
import functools
import itertools
import math
from typing import NamedTuple

from commlib import _core
from commlib.training.compression import Codec
from commlib.training.servers.layout import ServerLayout

MAX_IN_FLIGHT = 4
"""The most pieces in flight between a worker and a server, which bounds the server's memory."""

_SMALLEST = 8 << 10  # which the core sends without asking the receiver
_ROUNDS = 32  # pieces for each server, unless they would be too small or too large
_GOLDEN = (5**0.5 - 1) / 2  # whose multiples spread the most evenly


class Piece(NamedTuple):
    number: int
    server: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@functools.lru_cache(1024)
def cut(count: int, size: int, layout: ServerLayout, position: int = 0) -> tuple[Piece, ...]:
    """Cut `count` values, sent as `size` bytes. In each round, each server gets its share.

    Cuts fall between a codec's blocks, so that they add no padding. Small tensors go whole, to a
    server that their size and their `position` in a group choose.
    """
    if size <= _SMALLEST:
        ends = list(itertools.accumulate(layout.shares[:-1]))
        server = layout.servers[bisect.bisect(ends, (count + position) * _GOLDEN % 1)]
        return (Piece(0, server, 0, count),) if count else ()
    most = size * layout.shares[0]
    rounds = math.ceil(most / min(max(most / _ROUNDS, _SMALLEST), layout.piece))
    blocks = -(-count // _core.CODEC_BLOCK)
    marks = (
        index + mark for index in range(rounds) for mark in itertools.accumulate(layout.shares)
    )
    stops = [min(count, round(blocks * mark / rounds) * _core.CODEC_BLOCK) for mark in marks]
    spans = zip(itertools.cycle(layout.servers), itertools.pairwise([0, *stops]))
    filled = ((server, *span) for server, span in spans if span[0] < span[1])
    return tuple(Piece(number, *each) for number, each in enumerate(filled))


@functools.lru_cache(1024)
def cut_encoded(
    codec: Codec, count: int, layout: ServerLayout, position: int
) -> tuple[tuple[Piece, Codec], ...]:
    """Return each piece with its own codec."""
    pieces = cut(count, codec.size(count), layout, position)
    return tuple((piece, codec.for_part(piece.start, piece.stop, count)) for piece in pieces)
