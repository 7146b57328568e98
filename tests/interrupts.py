"""Interrupting a rank at a chosen place, however slow the machine is."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable

from harness import wait_until
from spawning import state_of


def interrupt_inside(function: str) -> None:
    """Send SIGINT to the main thread once it is in a function of this name."""
    main = threading.main_thread().ident
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    def is_inside() -> bool:
        stack = traceback.walk_stack(sys._current_frames()[main])
        return any(frame.f_code.co_name == function for frame, _ in stack)

    def interrupt() -> None:
        wait_until(is_inside)
        signal.pthread_kill(main, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()


def when_blocked(action: Callable[[], object], seconds: float = 0.1) -> threading.Thread:
    """Call `action` in a new thread, once the main thread has been in one call for `seconds`."""
    main = threading.main_thread()

    def position() -> tuple[object, int]:
        frame = sys._current_frames()[main.ident]
        return frame.f_code, frame.f_lasti

    def is_blocked() -> bool:
        before = position()
        time.sleep(seconds)
        # A thread that only waits for a CPU does not move either, but it is not asleep.
        return position() == before and state_of(main.native_id) == "S"

    def act() -> None:
        wait_until(is_blocked)
        action()

    thread = threading.Thread(target=act, daemon=True)
    thread.start()
    return thread


def interrupt_when_blocked(seconds: float = 0.1) -> threading.Thread:
    """Send SIGINT to this process, once the main thread has been in one call for `seconds`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return when_blocked(lambda: os.kill(os.getpid(), signal.SIGINT), seconds)
