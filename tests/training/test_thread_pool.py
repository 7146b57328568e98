"""Pools share their threads, and keep none that they do not need."""

import threading

from harness import wait_until

from commlib.training import thread_pool
from commlib.training.thread_pool import DaemonThreadPool


def test_a_full_pool_holds_up_no_other_and_idle_threads_end(monkeypatch):
    monkeypatch.setattr(thread_pool, "_MOST_THREADS", 3)
    monkeypatch.setattr(thread_pool, "_SECONDS_IDLE", 0.01)
    released, threads = threading.Event(), []

    def block():
        threads.append(threading.current_thread())
        released.wait()

    full = DaemonThreadPool()
    for _ in range(5):
        full.submit(block)
    wait_until(lambda: len(threads) == 3)
    DaemonThreadPool().submit(released.set)
    wait_until(lambda: len(threads) == 5)
    assert len(set(threads)) == 3
    wait_until(lambda: not any(thread.is_alive() for thread in threads))


def test_a_task_can_close_its_pool_and_later_tasks_run_at_once(monkeypatch):
    monkeypatch.setattr(thread_pool, "_SECONDS_TO_END", None)
    pool, closed, threads = DaemonThreadPool(), threading.Event(), []
    pool.submit(lambda: (pool.close(), closed.set()))
    wait_until(closed.is_set)
    pool.submit(lambda: threads.append(threading.current_thread()))
    assert threads == [threading.current_thread()]
