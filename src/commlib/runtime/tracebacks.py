"""Spotting a Python exception on a rank's stderr, for ranks that die before they can report it."""

_HEADER = b"Traceback (most recent call last):"
_KEPT = 1 << 15
_LINES_AFTER = 10


class TracebackScanner:
    def __init__(self) -> None:
        self._tail = b""

    def feed(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_KEPT:]

    def exception(self) -> str | None:
        """Return the line that names the exception, if the output ends with a traceback."""
        _, header, rest = self._tail.rpartition(_HEADER)
        lines = rest.decode(errors="replace").splitlines() if header else []
        for index, line in enumerate(lines):
            if line and not line[0].isspace():
                # Much output after it shows that the program caught it and went on.
                return line if len(lines) - index <= _LINES_AFTER else None
        return None
