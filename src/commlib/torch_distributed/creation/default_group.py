"""The communicator of the group that `init_process_group` makes."""

import threading
from typing import Any

import torch.distributed as dist

from commlib.communicator import Communicator
from commlib.communicator.start import connect
from commlib.errors import CommError
from commlib.rendezvous import from_store, variables
from commlib.settings import Settings
from commlib.torch_distributed.creation import _compat, store_server

_has_connected_before = threading.Event()


def hosts_store(options: Any) -> bool:
    url = _compat.init_method()
    return store_server.is_hosted_here(url, options.group_rank, options.group_size)


def open_default_group(
    options: Any, device: str, settings: Settings
) -> tuple[Communicator, dist.Store]:
    """Connect all ranks through PyTorch's store, and return the store that has served.

    `device` is the first of the back-end string.
    """
    store, rank, size = options.store, options.group_rank, options.group_size
    tracked = store_server.TrackedStore(store)
    url = _compat.init_method() or ""
    # Any other store may join the ranks of several torchrun jobs on purpose.
    run_id = variables.text("TORCHELASTIC_RUN_ID") if url.startswith("env://") else None
    try:
        rendezvous = from_store(tracked, rank, size, settings, run_id)
    except CommError as error:
        # A rank that starts again far ahead of rank 0 reaches the old server there, which then
        # ends. Rank 0 waits for it at the new one.
        is_stale = _has_connected_before.is_set() and isinstance(error.__cause__, dist.DistError)
        if not (is_stale and rank and url):
            raise
        store, _, _ = next(dist.rendezvous(url, rank, size, timeout=options.timeout))
        store = _compat.with_prefixes(store, options.group_id, device)
        rendezvous = from_store(store, rank, size, settings, run_id)
    comm = connect(rendezvous, settings)
    _has_connected_before.set()
    if hosts_store(options):
        tracked.delete_all()  # No rank connects before it has read its last key.
    return comm, store
