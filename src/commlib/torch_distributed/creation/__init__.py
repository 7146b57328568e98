"""Making the process groups that PyTorch asks for."""

from collections import Counter
from typing import Any

import torch.distributed as dist

from commlib.settings import Settings
from commlib.torch_distributed._compat import backend_of_each_device
from commlib.torch_distributed.creation import _compat, store_server
from commlib.torch_distributed.creation.default_group import hosts_store, open_default_group
from commlib.torch_distributed.creation.subgroups import open_subgroup
from commlib.torch_distributed.group import NAME, ProcessGroup
from commlib.torch_distributed.sequences import Sequences

DEVICES = ["cpu", "cuda"]

_uses_of_name: Counter[tuple[str, str]] = Counter()


def register_backend() -> None:
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=list(DEVICES))


def create(options: Any, pg_options: object = None) -> ProcessGroup:
    """PyTorch calls this on each member of a new group, with a store for that group only.

    The program's `pg_options` are ignored, as they are by Gloo.
    """
    store, timeout = options.store, options.timeout
    devices = _chosen_devices()
    # PyTorch passes its default as if the program had chosen it, and that would hide the variable.
    is_default = timeout in (dist.constants.default_pg_timeout, _default_of_nccl())
    settings = Settings.load(timeout=None if is_default else timeout.total_seconds())
    if is_default_group := not options.global_ranks_in_group:
        comm, store = open_default_group(options, devices[0], settings)
    else:
        comm = open_subgroup(options, settings)
    # This is also a barrier: the store may live in rank 0, which must not leave while others still
    # read from it. The first call on a GPU would be too late, since it may be a message.
    sequences = Sequences.open(comm, devices)
    if len(sequences.all) > 1 and not is_default_group:
        # Its deadlock detector must not find the keys of an earlier group of the same name.
        _uses_of_name[comm.job, options.group_id] += 1
        store = dist.PrefixStore(str(_uses_of_name[comm.job, options.group_id]), store)
    group = ProcessGroup(sequences, devices, store)
    if is_default_group and hosts_store(options):
        store_server.keep_after(group, store)
    return group


def _default_of_nccl() -> object:
    """PyTorch passes this one for a group that asked for NCCL, and gets commlib in its place."""
    asked_for_nccl = _compat.requested_backend() == "nccl"
    return dist.constants.default_pg_nccl_timeout if asked_for_nccl else None


def _chosen_devices() -> list[str]:
    backends = backend_of_each_device() or dict.fromkeys(DEVICES, NAME)
    text = ",".join(f"{device}:{name}" for device, name in backends.items())
    if set(backends.values()) != {NAME}:
        raise ValueError(
            f"the back end {text!r} cannot work, because PyTorch gives all of a group's tensors to "
            f"a back end that is written in Python, as {NAME} is. Pass {NAME!r} alone, which keeps "
            "CPU and CUDA collectives in separate sequences, or make a group for each back end."
        )
    if not set(backends) <= set(DEVICES):
        raise ValueError(f"the back end {text!r} cannot work: {NAME} serves only cpu and cuda")
    return list(backends)
