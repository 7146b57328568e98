"""Finding and ending everything that the ranks started. Run as a script, it is the watchdog.

Each rank leads a session. A session holds together where a process group does not: wrappers
such as `timeout` give their command a new group. This file imports nothing of commlib, so that
the watchdog starts in a bare interpreter.
"""

import os
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

_SECONDS_TO_DIE = 5.0


class _Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int


def occupied(sessions: Collection[int]) -> set[int]:
    """Return those of `sessions` in which a process is still alive."""
    return {process.session for process in _living() if process.session in sessions}


def send(sessions: Collection[int], number: int) -> None:
    """Send a signal once to each process of `sessions`."""
    for group in {process.group for process in _living() if process.session in sessions}:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def confine(session: int, cpus: Collection[int]) -> None:
    """Bind every thread of a session to `cpus`, as far as that is allowed."""
    for process in _living():
        with suppress(OSError):
            if process.session == session:
                for thread in os.listdir(f"/proc/{process.pid}/task"):
                    with suppress(OSError):
                        os.sched_setaffinity(int(thread), cpus)


def kill(sessions: Collection[int]) -> None:
    """Kill the processes of `sessions` and their descendants, and wait until they are gone."""
    targets = set(sessions)
    deadline = time.monotonic() + _SECONDS_TO_DIE
    is_late = False
    while not is_late:
        is_late = time.monotonic() > deadline
        living = _living()
        while True:
            victims = {process.pid for process in living if process.session in targets}
            spawned = {process.session for process in living if process.parent in victims}
            if spawned <= targets:
                break
            targets |= spawned
        if not victims:
            return
        for pid in victims:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)


def _living() -> list[_Process]:
    living = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            # The command's name comes first, in parentheses, and may hold anything.
            state, parent, group, session, *_ = file.read().rpartition(b")")[2].split()
            if state not in (b"Z", b"X"):
                living.append(_Process(int(name), int(parent), int(group), int(session)))
    return living


def _leader_writing_to(pipe: int) -> set[int]:
    for process in _living():
        if process.pid == process.session:
            with suppress(OSError):
                if os.readlink(f"/proc/{process.pid}/fd/1") == f"pipe:[{pipe}]":
                    return {process.session}
    return set()


def _watch() -> None:
    """Read what `Watchdog` writes until its end of the pipe closes, then kill the ranks."""
    sessions: set[int] = set()
    starting = None
    for word, number in map(str.split, sys.stdin):
        if word == "starting":
            starting = int(number)
        elif word == "ended":
            sessions.discard(int(number))
        else:
            starting = None
            sessions.add(int(number))
    if starting is not None:
        sessions |= _leader_writing_to(starting)
    kill(sessions)


if __name__ == "__main__":
    _watch()
