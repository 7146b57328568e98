"""Output that could not be written. The job goes on, but does not end as a success."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from commlib._util.log import logger
from commlib._util.text import counted

LOST_OUTPUT_STATUS = os.EX_IOERR


class LostOutputError(OSError):
    """A job has finished, but some of its output was lost. `results` has what it returned."""

    results: list[Any]


class LostOutput:
    def __init__(self) -> None:
        self._causes: dict[str, None] = {}

    def add(self, cause: str) -> None:
        """From any thread."""
        self._causes[cause] = None

    @contextmanager
    def writing_to(self, place: str) -> Iterator[None]:
        """Note an error of the block, and go on. Later writes may find room again."""
        try:
            yield
        except Exception as error:  # A stand-in for a standard stream may raise anything.
            cause = f"cannot write to {place}: {getattr(error, 'strerror', None) or error}"
            is_first = not self._causes
            self.add(cause)
            if is_first:
                with suppress(Exception):
                    logger.warning("%s. The job goes on, but output is being lost.", cause)

    def summary(self) -> str | None:
        """Return a line about what was lost, if anything was."""
        if not self._causes:
            return None
        first, *others = self._causes
        more = f" (and {counted(len(others), 'similar error')})" if others else ""
        return f"output was lost: {first}{more}"


def unless_lost(results: list[Any], summary: str | None) -> list[Any]:
    """Return the results of a job that has lost no output."""
    if summary is None:
        return results
    error = LostOutputError(f"{summary}. The ranks' results are in this error's `results`.")
    error.results = results
    raise error
