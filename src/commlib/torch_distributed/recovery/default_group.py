"""Replacing the default process group, with no use of PyTorch's store."""

from contextlib import suppress
from typing import Any, NoReturn

import torch.distributed as dist

from commlib.communicator import Communicator
from commlib.errors import CommError
from commlib.torch_distributed.creation import DEVICES
from commlib.torch_distributed.futures import finish_ordered_callbacks
from commlib.torch_distributed.group import NAME, ProcessGroup
from commlib.torch_distributed.recovery import _compat
from commlib.torch_distributed.sequences import Sequences


class _NoStore(dist.Store):  # type: ignore[misc]
    """The old store may have ended with its rank, and another back end would wait for it."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            "the ranks have changed, so the default process group has no store: a new group must "
            f"have the back end {NAME!r}"
        )

    set = get = add = check = wait = compare_set = delete_key = num_keys = _refuse


def is_ours() -> bool:
    return isinstance(dist.group.WORLD, ProcessGroup)


def communicator() -> Communicator:
    if not dist.is_initialized():
        raise ValueError(f"there is no default process group: call init_process_group({NAME!r})")
    if not is_ours():
        raise ValueError(
            f"the default process group's back end is {dist.get_backend()!r}, and only {NAME!r} "
            "can go on after a rank failure"
        )
    comm: Communicator = dist.group.WORLD._sequences.cpu.comm
    return comm


def close_others() -> None:
    """Close every group's communicators, except the one that `communicator` returns."""
    _close_all_but(communicator())


def close_all() -> None:
    """Ranks that wait for this one get `PeerLostError`, which a group's `abort` may not give."""
    _close_all_but(None)
    finish_ordered_callbacks()  # of a hook, which may still change its state
    for group in _our_groups():
        group.abort()


def _close_all_but(kept: Communicator | None) -> None:
    for sequence in (each for group in _our_groups() for each in group._sequences.all):
        if sequence.comm is not kept:
            with suppress(CommError):  # for calls on the GPU that the failure has aborted
                sequence.comm.close()


def replace(comm: Communicator) -> None:
    """Destroy all groups, and make one of `comm` the default. This is a collective."""
    backend, devices, timeout = NAME, DEVICES, None
    if is_ours():  # An elastic function may have destroyed it.
        backend, timeout = dist.get_backend(), dist.group.WORLD._sequences.timeout
        devices = [device.type for device in dist.group.WORLD.served_devices]
    sequences = Sequences.open(comm, devices)
    close_all()
    if dist.is_initialized():
        dist.destroy_process_group()
    store = _NoStore()
    if timeout is not None:
        sequences.set_timeout(timeout)
    group = ProcessGroup(sequences, devices, store)
    _compat.set_default_group(group, store, backend, ",".join(f"{x}:{NAME}" for x in devices))


def _our_groups() -> list[ProcessGroup]:
    return [group for group in _compat.all_groups() if isinstance(group, ProcessGroup)]
