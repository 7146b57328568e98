"""The workers' flight records, which their agent holds so that they outlast even SIGKILL."""

import copy
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from commlib import _core, status
from commlib.status.record import CommRecord, FlightRecord, decode

if TYPE_CHECKING:
    from commlib.runtime.failures import WorkerFailure

VARIABLE = _core.RECORD_VARIABLE
"""Names a rank's record. It means nothing on another host, or to another rank."""


class Records:
    """A record is memory with no name, so nothing is left behind. Each holds one descriptor."""

    def __init__(self) -> None:
        self._files: dict[int, int] = {}

    def variables(self, rank: int) -> dict[str, str]:
        """Make a record for `rank`, and return what its environment needs. This never fails."""
        try:
            if rank not in self._files:
                self._files[rank] = _core.new_record()
        except OSError:
            return {VARIABLE: ""}
        # By this path it reaches the rank even through a wrapper that closes inherited files.
        return {VARIABLE: f"/proc/{os.getpid()}/fd/{self._files[rank]}"}

    def read(self, rank: int) -> FlightRecord | None:
        """Return what a rank has noted so far, alive or not, unless its record is damaged."""
        try:
            return decode(os.pread(self._files[rank], _core.RECORD_SIZE, 0))
        except (KeyError, OSError, ValueError):
            return None

    def discard(self, rank: int) -> None:
        if rank in self._files:
            os.close(self._files.pop(rank))

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])


def explain(records: Mapping[int, FlightRecord], failures: Iterable["WorkerFailure"]) -> list[str]:
    """Return a few lines on where the ranks' calls diverged, or none if they were in step."""
    # One rank's bad argument is a mismatch on the others.
    mismatch = any(failure.may_be_mismatch for failure in failures)
    return status.divergence(_unhandled(records, mismatch=mismatch))


def lost_members(record: FlightRecord) -> list[int] | None:
    """Return the ranks that a rank's failed calls lost, or None if it is past any failed call."""
    current = (each for each in record["communicators"] if not _was_left(each, record))
    failed = [call for each in current for call in each["calls"] if call["state"] == "failed"]
    lost = {member for call in failed if (member := call["awaited"]) is not None}
    return sorted(lost) if failed else None


def _unhandled(records: Mapping[int, FlightRecord], *, mismatch: bool) -> dict[int, FlightRecord]:
    """Return the records without the errors that the program has dealt with.

    A refused call breaks nothing, so it explains only a job that a `mismatch` has ended. A broken
    communicator explains nothing once all of its ranks have gone on to others.
    """
    current = {
        (track["job"], track["id"])
        for record in records.values()
        for track in record["communicators"]
        if not _was_left(track, record)
    }
    kept = copy.deepcopy(dict(records))
    for record in kept.values():
        tracks = [each for each in record["communicators"] if (each["job"], each["id"]) in current]
        record["communicators"] = tracks
        for call in (call for track in tracks for call in track["calls"]):
            if call["state"] == "refused" and not mismatch:
                call["state"] = "done"
    return kept


def _was_left(track: CommRecord, record: FlightRecord) -> bool:
    """Tell whether a rank has no call under way here, and has finished a later one elsewhere."""
    if any(call["state"] == "running" for call in track["calls"]):
        return False
    age = min((call["milliseconds"] for call in track["calls"]), default=0)
    calls = (call for each in record["communicators"] for call in each["calls"])
    return any(call["state"] == "done" and call["milliseconds"] < age for call in calls)
