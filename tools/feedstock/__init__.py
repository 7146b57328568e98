"""The code of build-locally.py. It needs only the standard library, of Python 3.9 or later."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class BuildError(Exception):
    """A failure whose message is all that the user needs."""
