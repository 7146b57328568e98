"""Threads that wait for calls and complete their futures, since requests have no callbacks."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable

Task = Callable[[], None]

# A receive may wait for hours and a callback for another future, so one thread is too few.
_MOST_THREADS = 64
_SECONDS_TO_END = 2.0
_SECONDS_IDLE = 5.0


class DaemonThreadPool:
    """A pool that holds threads only while it has tasks, so that a process can have many pools.

    `ThreadPoolExecutor` joins its threads at exit, before the communicator is closed, and so would
    hang on any call that the other ranks never make.
    """

    def __init__(self) -> None:
        self._tasks: deque[Task] = deque()
        self._thread_count = 0
        self._serving: set[int] = set()
        self._changed = threading.Condition()
        self._closed = False

    def submit(self, task: Task) -> None:
        with self._changed:
            if not self._closed:
                self._tasks.append(task)
                if self._thread_count < _MOST_THREADS:
                    _shared.run(self._serve)
                    self._thread_count += 1
                return
        task()

    def close(self) -> None:
        """Wait for the tasks: one that is inside PyTorch as Python exits aborts the process."""
        with self._changed:
            self._closed = True
            own = threading.get_ident() in self._serving
            self._changed.wait_for(lambda: self._thread_count == own, _SECONDS_TO_END)

    def _serve(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            self._serving.add(thread)
            try:
                while self._tasks:
                    self._run_next()
            finally:
                self._serving.remove(thread)
                self._thread_count -= 1
                self._changed.notify_all()

    def _run_next(self) -> None:
        task = self._tasks.popleft()
        self._changed.release()
        try:
            task()
            del task  # It holds tensors, and may be all that holds a group.
        finally:
            self._changed.acquire()


class _SharedThreads:
    """Runs each task at once, on an idle thread or a new one. A thread that stays idle ends."""

    def __init__(self) -> None:
        self._forget_threads()
        os.register_at_fork(after_in_child=self._forget_threads)

    def run(self, task: Task) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="commlib-wait", daemon=True).start()
        self._tasks.put(task)

    def _forget_threads(self) -> None:
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def _serve(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_SECONDS_IDLE)
            except queue.Empty:
                if self._idle.acquire(blocking=False):  # or a task is on its way
                    return
                continue
            task()
            del task
            self._idle.release()


_shared = _SharedThreads()
