"""A flight record as plain values, which JSON can carry."""

import json
from typing import Literal, NotRequired, TypedDict

from commlib import _core
from commlib.status.background import without_background

VERSION = 1
"""The version of this format. The core's layout in memory has a version of its own."""


class CallRecord(TypedDict):
    number: int | None
    """Of a collective, as errors count them; 0 is start-up. None for a send or a receive."""
    call: str
    state: Literal["running", "done", "refused", "failed"]
    """A mismatch or a bad argument is refused, and breaks nothing."""
    milliseconds: int
    """Since it started if it is running, and else since it ended."""
    awaited: int | None
    """The member whose data a running call needs next, or the first lost one if the call failed."""


class CommRecord(TypedDict):
    """The last calls of one communicator, oldest first. A member is a rank of its `init`."""

    job: str
    id: str
    split: bool
    open: bool
    pid: int
    member: int
    rank: int
    size: int
    members: list[int] | None
    """By rank, for a group of up to 240 that was split off."""
    name: NotRequired[str | None]
    """Of a sub-group, such as "2 ('mesh_tp')". Records that were saved earlier lack the key."""
    global_rank: NotRequired[int | None]
    """The number that a sub-group's errors give this rank."""
    calls: list[CallRecord]


class FlightRecord(TypedDict):
    version: int
    communicators: list[CommRecord]


def flight_record() -> FlightRecord:
    """Read the latest calls of this process's communicators, broken and closed ones included.

    Returns:
        A dict that `json.dumps` accepts, with the keys "version" and "communicators". Each
        communicator lists up to 32 collectives and 16 sends and receives, oldest first.
    """
    return {"version": VERSION, "communicators": without_background(json.loads(_core.own_record()))}


def decode(memory: bytes) -> FlightRecord:
    """Read a record that the core wrote on this host. Anything else is a ValueError."""
    comms = json.loads(_core.read_record(memory))
    return {"version": VERSION, "communicators": without_background(comms)}


def last_collective(comm: CommRecord) -> CallRecord | None:
    return next((call for call in reversed(comm["calls"]) if call["number"] is not None), None)


def title(call: CallRecord) -> str:
    """Return "#12 allreduce(sum) float32[8]", or only the call if users know no number for it."""
    return f"#{call['number']} {call['call']}" if call["number"] else call["call"]
