"""Taking over the launcher's signals for the length of a job."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
"""Forwarded, and the job then has its grace period to end."""
PASSING = (signal.SIGUSR1, signal.SIGUSR2)
"""Only forwarded. Schedulers send them to ask for a checkpoint."""


@contextmanager
def intercepted(handler: Callable[[int], None]) -> Iterator[None]:
    """Send to `handler` the signals that the program neither handles nor ignores, as nohup does."""
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (*STOPPING, *PASSING, signal.SIGTSTP):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    before = signal.signal(number, lambda number, _: handler(number))
                    restore.callback(signal.signal, number, before)
            # While SIGCHLD is ignored, the kernel throws exit statuses away.
            if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                restore.callback(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
        yield


def suspend_self() -> None:
    """Stop as Ctrl-Z would have done, and return when continued."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    try:
        signal.raise_signal(signal.SIGTSTP)
    finally:
        signal.signal(signal.SIGTSTP, handler)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
