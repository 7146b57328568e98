"""The encoding of messages, and the check of their fields."""

import dataclasses
import enum
import json
import math
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from commlib._rpc import Message, ProtocolError
from commlib._rpc.message import HEADER, MAX_SIZE, decode, encode


class Color(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: float


@dataclasses.dataclass
class Box:
    corners: list[Point]


class Everything(Message):
    flag: bool = False
    count: int = 0
    seconds: float = math.inf
    text: str = "é\udcff"
    data: bytes = b"\0\xff"
    ports: range | None = range(1, 9)
    color: Color = Color.RED
    mode: Literal["a", "b"] = "a"
    pair: tuple[int, str] = (1, "x")
    many: tuple[bytes, ...] = (b"", b"x")
    table: dict[int, list[Box]] | None = None
    either: float | int | Point | Box = 1
    free: Any = None


def framed(text):
    return HEADER.pack(len(text), 0) + text


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"table": {3: [Box([Point(1, 2.5)])]}, "ports": None},
        {"either": Box([])},
        {"either": Point(1, 2.0)},
        {"either": 1.5},
        {"free": {"a": [1, None, b"x"], 2: {}}},
    ],
)
def test_a_message_comes_back_with_the_same_values_and_types(fields):
    assert repr(decode(encode(Everything(**fields)))) == repr(Everything(**fields))


def test_numbers_arrive_as_the_declared_python_type():
    received = decode(encode(Everything(count=np.int8(3), seconds=2, either=np.float32(0.5))))
    assert repr((received.count, received.seconds, received.either)) == "(3, 2.0, 0.5)"


@pytest.mark.parametrize(
    "fields",
    [
        {"flag": 1},
        {"count": True},
        {"count": 1.0},
        {"seconds": 10**400},
        {"text": b"x"},
        {"data": "x"},
        {"color": "red"},
        {"mode": "c"},
        {"pair": (1, "x", 2)},
        {"many": [1]},
        {"table": {"3": []}},
        {"either": None},
        {"either": Everything()},
        {"free": Point(1, 2)},
    ],
)
def test_a_field_of_the_wrong_type_is_refused(fields):
    with pytest.raises(ProtocolError, match="malformed"):
        decode(encode(Everything(**fields)))


def test_what_cannot_be_sent_is_an_error_for_the_sender():
    with pytest.raises(TypeError, match="cannot hold a set"):
        encode(Everything(free=set()))
    with pytest.raises(ValueError, match="limited to"):
        encode(Everything(data=bytes(MAX_SIZE)))


TEMPLATE = json.loads(encode(Everything(data=b"", many=()))[HEADER.size :])
((NAME, FIELDS),) = TEMPLATE.items()
tags = st.sampled_from([NAME, NAME.replace("Everything", "Color"), "bytes", "dict", "range"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tags, inner, max_size=2),
    max_leaves=6,
)
with_one_field_replaced = st.builds(
    lambda at, value: {NAME: [*FIELDS[:at], value, *FIELDS[at + 1 :]]},
    st.integers(0, len(FIELDS)),
    values,
)


@settings(deadline=None, derandomize=True, database=None, max_examples=300)
@given(st.binary() | (values | with_one_field_replaced).map(lambda x: json.dumps(x).encode()))
@example(b"[" * 100_000)
@example(b"1" * 10_000)
@example(b'{"_rpc.message.Message": []}')
def test_any_text_is_a_whole_message_or_a_protocol_error(text):
    with suppress(ProtocolError):
        assert isinstance(decode(framed(text)), Everything)
