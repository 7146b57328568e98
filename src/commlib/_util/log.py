"""The logger that every diagnostic goes through. docs/settings.md describes it.

A program that configures `logging` gets the records in its own handlers. Otherwise they are
printed on stderr.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("commlib")

_LEVELS = {name: getattr(logging, name.upper()) for name in ("error", "warning", "info", "debug")}
_setting = logging.NOTSET  # the level that `set_level` last gave the logger


def for_rank(rank: int) -> logging.LoggerAdapter[logging.Logger]:
    """Return the logger, with `rank` as an attribute of each record."""
    return logging.LoggerAdapter(logger, {"rank": rank})


def set_level(name: str | None) -> None:
    """Apply the `log_level` setting, unless it is unset or the program has set a level itself."""
    global _setting
    if name in _LEVELS and logger.level in (logging.NOTSET, _setting):
        _setting = _LEVELS[name]
        logger.setLevel(_setting)


@contextmanager
def level(name: str | None) -> Iterator[None]:
    """As `set_level`, until the block ends: a job's setting is not that of the job's caller."""
    global _setting
    setting, before = _setting, logger.level
    set_level(name)
    has_changed = logger.level != before
    try:
        yield
    finally:
        if has_changed:
            _setting = setting
            logger.setLevel(before)


class _StderrFallback(logging.Handler):
    """Replaces `logging.lastResort`, which drops levels below WARNING and has no prefix."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = list(self._other_handlers())
        if any(record.levelno >= handler.level for handler in handlers):
            return
        # A handler's own level may hide a record, but not one that `log_level` asks for.
        if handlers and not (_setting and logger.level == _setting):
            return
        rank = f" (rank {record.rank})" if hasattr(record, "rank") else ""
        try:
            # One write, so that the lines of several ranks do not mix.
            _write(f"commlib {record.levelname.lower()}{rank}: {self.format(record)}\n")
        except OSError:
            pass  # There is nowhere to say so.
        except Exception:
            self.handleError(record)

    def _other_handlers(self) -> Iterator[logging.Handler]:
        yield from (each for each in logger.handlers if each is not self)
        if logger.propagate:
            # A NullHandler on the root comes from some library, and is not meant to silence ours.
            yield from (h for h in logging.root.handlers if not isinstance(h, logging.NullHandler))


def _write(text: str) -> None:
    stream, is_replaced = sys.stderr, sys.stderr is not sys.__stderr__
    if is_replaced:
        stream.write(text)
        stream.flush()
        return
    # Past the buffer: text that is stuck there, as on a full disk, makes Python exit with 120.
    stream.flush()
    with open(stream.fileno(), "wb", closefd=False) as file:
        file.write(text.encode(stream.encoding, "backslashreplace"))


logger.addHandler(_StderrFallback())
# For processes that never call `init`. `Settings` reports a bad value.
set_level(os.environ.get("COMMLIB_LOG_LEVEL", "").strip().lower())
