"""Makes releases, and keeps the recipe up with them. docs/maintaining.md is the manual."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class ReleaseError(Exception):
    """A failure whose message is all that the user needs."""
