"""Keeps new workers off a host on which one has just failed."""

import math


class HostCooldown:
    """Each cooldown of a host is twice the one before, until it has worked for the longest."""

    def __init__(self, shortest: float, longest: float) -> None:
        self._shortest, self._longest = shortest, longest
        self._latest: dict[str, tuple[float, float]] = {}  # Each host's length and end.

    def begin(self, host: str, now: float) -> float | None:
        """Return the cooldown's length, or None if one is active: workers fail together."""
        length, end = self._latest.get(host, (0.0, -math.inf))
        if now < end:
            return None
        starts_afresh = not length or now - end > self._longest
        length = self._shortest if starts_afresh else min(2 * length, self._longest)
        self._latest[host] = length, now + length
        return length

    def is_active(self, host: str, now: float) -> bool:
        return host in self._latest and now < self._latest[host][1]

    def has_failed(self, host: str) -> bool:
        return host in self._latest
