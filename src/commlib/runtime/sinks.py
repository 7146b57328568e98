"""Where the ranks' output goes: the launcher's own stdout and stderr, and files."""

import codecs
import os
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TextIO


class Sink(NamedTuple):
    write: Callable[[bytes], None]
    """Raises BrokenPipeError if the reader has gone."""
    identity: object
    """Equal for sinks that lead to the same place, such as one terminal."""
    finish: Callable[[], None] = lambda: None
    """Raises if what was written has not arrived, which NFS reports only now."""


STREAM_NAMES = "stdout", "stderr"


def sink_for(stream: TextIO | None) -> Sink:
    """Pass bytes unchanged to a real standard stream, and text to a stand-in, as in a notebook."""
    if stream is None or getattr(stream, "closed", False):
        return Sink(lambda data: None, None)
    if not any(stream is standard for standard in (sys.__stdout__, sys.__stderr__)):
        return _text_sink(stream)
    with suppress(OSError):
        stream.flush()
    descriptor = stream.fileno()
    status = os.fstat(descriptor)
    identity = status.st_dev, status.st_ino
    return Sink(partial(write_all, descriptor), identity, lambda: os.close(os.dup(descriptor)))


def say(lines: list[str]) -> None:
    """Print the launcher's report on a job."""
    text = "".join(f"commlib: {line}\n" for line in lines)
    with suppress(OSError):
        sink_for(sys.stderr).write(text.encode(errors="backslashreplace"))


def _text_sink(stream: TextIO) -> Sink:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    encoding = getattr(stream, "encoding", None) or "utf-8"

    def write(data: bytes) -> None:
        stream.write(decoder.decode(data).encode(encoding, "replace").decode(encoding))
        stream.flush()

    return Sink(write, id(stream))


def write_all(descriptor: int, data: bytes) -> None:
    """One write may take only a part, as when the disk fills up."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:  # Another program that shares it made it non-blocking.
            select.select([], [descriptor], [])
