"""Threads that wait for calls and complete their futures, since requests have no callbacks."""

import queue
import threading
from collections.abc import Callable

from commlib._util.deadline import join_all

# A receive may wait for hours and a callback for another future, so one thread is too few.
_MOST_THREADS = 64
_SECONDS_TO_END = 2.0


class DaemonThreadPool:
    """A pool that grows on demand.

    `ThreadPoolExecutor` joins its threads at exit, before the communicator is closed, and so would
    hang on any call that the other ranks never make.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, task: Callable[[], None]) -> None:
        with self._lock:
            if not self._closed:
                self._tasks.put(task)
                if not self._idle.acquire(blocking=False) and len(self._threads) < _MOST_THREADS:
                    thread = threading.Thread(target=self._serve, name="commlib-wait", daemon=True)
                    thread.start()
                    self._threads.append(thread)
                return
        task()

    def close(self) -> None:
        """End the threads: one that is inside PyTorch as Python exits would abort the process."""
        with self._lock:
            self._closed = True
        for _ in self._threads:
            self._tasks.put(None)
        join_all(set(self._threads) - {threading.current_thread()}, _SECONDS_TO_END)

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # It holds tensors.
            self._idle.release()
