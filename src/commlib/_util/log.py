"""The logger that every diagnostic goes through.

A program that configures `logging` gets the records in its own handlers. Otherwise they are
printed on stderr.
"""

import logging
import sys

logger = logging.getLogger("commlib")


def for_rank(rank: int) -> logging.LoggerAdapter[logging.Logger]:
    """Return the logger, with `rank` as an attribute of each record."""
    return logging.LoggerAdapter(logger, {"rank": rank})


class _StderrUnlessConfigured(logging.Handler):
    """Replaces `logging.lastResort`, which drops levels below WARNING and has no prefix."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) > 1 or (logger.propagate and logging.root.handlers):
            return
        rank = f" (rank {record.rank})" if hasattr(record, "rank") else ""
        try:
            # One write, so that the lines of several ranks do not mix.
            sys.stderr.write(f"commlib {record.levelname.lower()}{rank}: {self.format(record)}\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


logger.addHandler(_StderrUnlessConfigured())
