"""A trace in Chrome's JSON format, which Perfetto opens: one track for each tensor."""

import json
import os
import threading
import time
from contextlib import suppress
from typing import Any, BinaryIO

from commlib.training.signatures import Signature

_END = b"]\n"


class Timeline:
    def __init__(self) -> None:
        self.is_open = False
        self._lock = threading.Lock()
        self._file: BinaryIO | None = None
        self._tracks: dict[str, int] = {}
        self._marks_cycles = False
        self._start = 0.0

    def open(self, path: str | os.PathLike[str], mark_cycles: bool) -> None:
        self.close()
        file = open(path, "wb")  # noqa: SIM115
        with self._lock:
            self._file, self._tracks, self._marks_cycles = file, {}, mark_cycles
            self._start, self.is_open = time.monotonic(), True
            self._append(file, "[" + json.dumps(_label("process_name", 0, "commlib")))

    def close(self) -> None:
        with self._lock:
            file, self._file, self.is_open = self._file, None, False
        if file:
            with file:
                file.write(_END)

    def mark_cycle(self) -> None:
        if self._marks_cycles:
            self._write("rounds", {"name": "CYCLE_START", "ph": "i", "s": "p"}, time.monotonic())

    def record(self, signature: Signature, submitted: float, started: float) -> None:
        """Add an operation that has just ended: its wait for the other ranks, and then its run."""
        ended, kind = time.monotonic(), signature.kind.upper()
        track = signature.key.rpartition(" #")[0] if signature.key[-1].isdigit() else signature.key
        submitted, started = max(submitted, self._start), max(started, self._start)
        tensors = [f"{name} {dtype}{list(shape)}".strip() for name, dtype, shape in signature.specs]
        for name, start, end, details in (
            (f"NEGOTIATE_{kind}", submitted, started, {}),
            (kind, started, ended, {"tensors": tensors}),
        ):
            # Unnamed operations share a track and may overlap, which only this kind of event can.
            event = {"name": name, "cat": "commlib", "id": signature.key, "args": details}
            if track == signature.key:
                self._write(track, {"name": name, "ph": "X", "args": details}, start, end)
            else:
                self._write(track, event | {"ph": "b"}, start)
                self._write(track, event | {"ph": "e"}, end)

    def _write(self, track: str, event: dict[str, Any], start: float, end: float = 0) -> None:
        with self._lock:
            if not self._file:
                return
            events = []
            if track not in self._tracks:
                self._tracks[track] = len(self._tracks) + 1
                events.append(_label("thread_name", self._tracks[track], track))
            begin = int((start - self._start) * 1e6)
            event = event | {"pid": 0, "tid": self._tracks[track], "ts": begin}
            if end:
                event["dur"] = int((end - self._start) * 1e6) - begin
            self._append(self._file, "".join(f",\n{json.dumps(x)}" for x in [*events, event]))

    def _append(self, file: BinaryIO, text: str) -> None:
        try:
            file.write(text.encode())
            # `close` may run at exit, where an error no longer fails the process. So the room for
            # the end is taken now.
            if file.seekable():
                file.write(b" " * len(_END))
                file.flush()
                file.seek(-len(_END), os.SEEK_CUR)
            file.flush()  # so that the file of a killed job can be opened too
        except OSError as error:
            self._file, self.is_open = None, False
            with suppress(OSError):
                file.close()
            message = f"cannot write the timeline: {error.strerror}"
            raise OSError(error.errno, message, os.fspath(file.name)) from None


def _label(what: str, track: int, name: str) -> dict[str, Any]:
    return {"name": what, "ph": "M", "pid": 0, "tid": track, "args": {"name": name}}
