"""Deadlines: when a wait should warn, and when it should give up."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterable

# A signal that lands on another thread does not wake this one, so no sleep is long.
_LONGEST_POLL = 0.2
_SHORTEST_EXTENSION, _LONGEST_EXTENSION = 0.01, 1.0


class Deadline:
    """A wait of `timeout` seconds, which counts as a stall after `warn_after`."""

    def __init__(self, timeout: float, warn_after: float = math.inf) -> None:
        self.timeout = timeout
        self._warn_after = warn_after
        self._start = time.monotonic()
        self._end = timeout
        self._is_extended = False

    @classmethod
    def until(cls, moment: float) -> Deadline:
        """Start a wait that ends at a reading of the monotonic clock, which may have passed."""
        return cls(moment - time.monotonic())

    @property
    def expired(self) -> bool:
        """Whether to give up. Ask it between two looks at the data.

        It is False the first time after the deadline, so that the caller looks once more. A caller
        that comes late was not running, and perhaps its other threads were not either. It gets
        that time again, up to a second, in which they can take in what has arrived.
        """
        if (late := self.elapsed - self._end) < 0:
            return False
        if self._is_extended:
            return True
        self._is_extended = True
        self._end += late + min(max(late, _SHORTEST_EXTENSION), _LONGEST_EXTENSION)
        return False

    def poll_interval(self) -> float:
        """Return how long to sleep before looking at the clock again."""
        return max(0.0, min(_LONGEST_POLL, min(self._warn_after, self._end) - self.elapsed))

    def pause(self, at_least: float = 0.0) -> None:
        """Sleep between two polls, for a small part of the time that has passed."""
        time.sleep(min(self.poll_interval(), max(at_least, self.elapsed / 20)))

    def warning_due(self) -> bool:
        """Return True once, when the wait has become a stall."""
        if self.elapsed < self._warn_after:
            return False
        self._warn_after = math.inf
        return True

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start


def join_all(threads: Iterable[threading.Thread], seconds: float) -> None:
    """Wait for the threads to end, for so long in all."""
    deadline = Deadline(seconds)
    for thread in threads:
        while thread.is_alive() and not deadline.expired:
            thread.join(deadline.poll_interval())
