"""Merging streams into whole, tagged lines, without holding back prompts and progress bars."""

import math
import re
from collections.abc import Callable

SHOW_AFTER = 0.1
"""Seconds after which an unfinished line is shown as it is."""
INTERRUPT_AFTER = 1.0
"""Seconds for which other output waits for a shown line to be finished."""
MAX_HELD = 16 << 20
"""Bytes of one stream beyond which it waits for nothing."""

# A carriage return starts the line over, so it needs its tag again, unless it is part of CRLF.
_LINE_START = re.compile(rb"(?<=\n)(?=[^\r])|(?<=\r)(?=[^\r\n])")


class Stream:
    """One rank's stdout or stderr, and what has not been shown of it."""

    def __init__(self, tag: bytes, write: Callable[[bytes], None]) -> None:
        self.tag = tag
        self.write = write
        self.held = bytearray()
        self.held_since = 0.0
        self.whole = 0  # How much of `held` is finished lines.
        self.ended = False

    def feed(self, data: bytes, now: float) -> None:
        if not self.held:
            self.held_since = now
        if (newline := data.rfind(b"\n")) >= 0:
            self.whole = len(self.held) + newline + 1
        self.held += data


class Screen:
    """The streams that share a terminal or file. At most one has an unfinished line on it."""

    def __init__(self) -> None:
        self.streams: list[Stream] = []
        self._open: Stream | None = None
        self._interrupted: set[Stream] = set()
        self._last_byte = b"\n"

    def show(self, now: float) -> float:
        """Write what is due, and return the time at which more will be."""
        if self._open is not None:
            self._continue_line(self._open, now)
        # Finished lines go first, so that they do not queue behind a fragment shown just now.
        for stream in self.streams:
            if stream.whole and self._due(stream) <= now:
                self._write(stream, stream.whole, now)
        for stream in sorted(self.streams, key=lambda stream: stream.held_since):
            if self._due(stream) <= now:
                self._write(stream, len(stream.held), now)
                if stream.ended:
                    self._end_line()
        return min(map(self._due, self.streams), default=math.inf)

    def interrupt(self) -> None:
        """End the unfinished line, if there is one, so that something else can be written."""
        if self._open is not None:
            self._interrupted.add(self._open)
            self._end_line()

    def _continue_line(self, stream: Stream, now: float) -> None:
        if stream.held:
            self._write(stream, stream.whole or len(stream.held), now)
        if stream.ended and stream is self._open:
            self._end_line()

    def _due(self, stream: Stream) -> float:
        if not stream.held:
            return math.inf
        if len(stream.held) > MAX_HELD:
            return stream.held_since
        if self._open is not None:
            return stream.held_since + INTERRUPT_AFTER
        return stream.held_since + (0 if stream.whole or stream.ended else SHOW_AFTER)

    def _write(self, stream: Stream, size: int, now: float) -> None:
        data = bytes(stream.held[:size])
        del stream.held[:size]
        stream.whole, stream.held_since = 0, now
        if stream in self._interrupted:
            self._interrupted.remove(stream)
            data = data.removeprefix(b"\n")  # The interruption has ended that line already.
        if not data:
            return
        if self._open is not stream:
            self.interrupt()
        stream.write(_tagged(data, stream.tag, self._last_byte))
        self._last_byte = data[-1:]
        self._open = None if self._last_byte == b"\n" else stream

    def _end_line(self) -> None:
        if self._open is not None:
            self._open.write(b"\n")
            self._open, self._last_byte = None, b"\n"


def _tagged(data: bytes, tag: bytes, before: bytes) -> bytes:
    text = before + data
    if b"\r" in text:
        return _LINE_START.sub(tag, text)[1:]
    # The same as above for the common case, and many times faster.
    return text[:-1].replace(b"\n", b"\n" + tag)[1:] + text[-1:]
