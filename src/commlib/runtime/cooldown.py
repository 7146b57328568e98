"""Keeping new workers off a host that has just failed."""

import math


class HostCooldown:
    def __init__(self, shortest: float, longest: float) -> None:
        self._shortest, self._longest = shortest, longest
        self._last: dict[str, tuple[float, float]] = {}  # A host's latest rest: length and end.

    def begin(self, host: str, now: float) -> float | None:
        """Return the length of the rest, unless the host has one: its workers fail together."""
        length, end = self._last.get(host, (0.0, -math.inf))
        if now < end:
            return None
        forgiven = now - end > self._longest
        length = self._shortest if forgiven or not length else min(2 * length, self._longest)
        self._last[host] = length, now + length
        return length

    def resting(self, host: str, now: float) -> bool:
        return host in self._last and now < self._last[host][1]

    def has_failed(self, host: str) -> bool:
        return host in self._last
