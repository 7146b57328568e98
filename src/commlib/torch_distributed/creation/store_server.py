"""Keeping rank 0's `TCPStore` alive between `destroy_process_group` and the next start.

Destroying is no barrier. A rank that starts again may be connecting to the old server just as rank
0 ends it, and PyTorch then raises. If the server lives on instead, PyTorch uses it again.
"""

import os
import threading
import weakref
from contextlib import suppress

import torch.distributed as dist

from commlib.rendezvous import master

_SECONDS_KEPT = 2.0
# PyTorch counts the ranks that have connected.
_KEYS_OF_A_NEW_STORE = 1

_kept: list[tuple[threading.Timer, list[dist.Store]]] = []


def is_hosted_here(init_method: str | None, rank: int, size: int) -> bool:
    """Return whether `init_process_group` has started a server in this process, for other ranks."""
    return (
        (init_method or "").startswith(("env://", "tcp://"))
        and rank == 0
        and size > 1
        and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    )


class TrackedStore:
    """Notes the keys of a rendezvous. Rank 0 writes or reads every one of them."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._keys: dict[str, None] = {}

    def set(self, key: str, value: bytes) -> None:
        self._keys[key] = None
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self._keys[key] = None
        return bytes(self._store.get(key))

    def check(self, keys: list[str]) -> bool:
        return bool(self._store.check(keys))

    def delete_key(self, key: str) -> bool:
        self._keys.pop(key, None)
        return bool(self._store.delete_key(key))

    def delete_all(self) -> None:
        for key in list(self._keys):
            self.delete_key(key)


def keep_after(group: dist.ProcessGroup, store: dist.Store) -> None:
    """Keep `store` for a moment after `group` is freed, and let go of any earlier one."""
    _release()
    weakref.finalize(group, _keep, store, os.getpid()).atexit = False  # type: ignore[misc]


def _keep(store: dist.Store, owner: int) -> None:
    # No thread can start once Python is exiting.
    with suppress(RuntimeError):
        # The next user expects a new store, and must not find the program's or Gloo's old keys.
        if os.getpid() == owner and store.num_keys() <= _KEYS_OF_A_NEW_STORE:
            held = [store]
            timer = threading.Timer(_SECONDS_KEPT, held.clear)
            timer.name, timer.daemon = "commlib-store", True
            timer.start()
            _kept.append((timer, held))


def _release() -> None:
    while _kept:
        timer, held = _kept.pop()
        timer.cancel()
        held.clear()


master.before_listening.append(_release)
