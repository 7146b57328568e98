"""The ranks' flight records, which their parent holds so that they outlast even SIGKILL.

In the process that starts a host's ranks:

    with closing(Records()) as records:
        start(rank, env={**env, **records.variables(rank)})   # for each; no file is inherited
        ...                                                   # the job fails
        found = records.collect()                             # {rank: a value that JSON can carry}

Then, with what every host found (JSON makes the keys text; `divergence` takes either):

    for line in divergence(found): ...                        # before the first failure's line
"""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress

from commlib import _core, status
from commlib.status.record import CommRecord, FlightRecord, decode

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

    def collect(self) -> dict[int, FlightRecord]:
        """Return what the ranks have noted so far, alive or not. A damaged record is left out."""
        found = {}
        for rank, file in self._files.items():
            with suppress(OSError, ValueError):
                found[rank] = decode(os.pread(file, _core.RECORD_SIZE, 0))
        return found

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])


def unhandled(records: Mapping[int, FlightRecord], *, mismatch: bool) -> dict[int, FlightRecord]:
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


def divergence(records: Mapping[int, FlightRecord] | Mapping[str, FlightRecord]) -> list[str]:
    """Return a few lines on where the ranks parted, or none if they were in step."""
    return status.divergence({int(rank): record for rank, record in records.items()})
