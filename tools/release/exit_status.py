"""Turns the outcome of a tool's work into a message and an exit status."""

import signal
import sys
from collections.abc import Callable

from . import ReleaseError


def exit_status_of(work: Callable[[], object]) -> int:
    # So that a cancelled job or a closed terminal cleans up as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        work()
    except (ReleaseError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0
