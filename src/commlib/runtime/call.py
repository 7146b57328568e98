"""The files through which `commlib.run` gives ranks a function, and gets its results."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO

VARIABLE = "COMMLIB_CALL_FILES"
"""Tells a rank the descriptors of the call and of its reply."""


class Call:
    """The files have no names: no other user can open them, and no crash leaves them behind."""

    def __init__(self, ranks: Iterable[int]) -> None:
        with ExitStack() as stack:
            self.request: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())
            self.replies: dict[int, IO[bytes]] = {
                rank: stack.enter_context(tempfile.TemporaryFile()) for rank in ranks
            }
            self._files = stack.pop_all()

    def add(self, rank: int) -> None:
        """Make room for the reply of a rank that starts late."""
        self.replies[rank] = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def descriptors(self, rank: int) -> tuple[int, int]:
        self.request.flush()
        return self.request.fileno(), self.replies[rank].fileno()

    def close(self) -> None:
        self._files.close()
