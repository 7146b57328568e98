"""Making the process groups that PyTorch asks for."""

from typing import Any

import torch
import torch.distributed as dist

from commlib.communicator.start import connect
from commlib.rendezvous import from_store
from commlib.settings import Settings
from commlib.torch_distributed import _compat
from commlib.torch_distributed.group import NAME, ProcessGroup
from commlib.torch_distributed.sequences import Sequences
from commlib.torch_distributed.subgroups import open_subgroup

DEVICES = ["cpu", "cuda"]


def register_backend() -> None:
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=list(DEVICES))


def create(options: Any, pg_options: object = None) -> ProcessGroup:
    """PyTorch calls this on each member of a new group, with a store for that group only.

    The program's `pg_options` are ignored, as they are by Gloo.
    """
    store, size, timeout = options.store, options.group_size, options.timeout
    devices = _chosen_devices()
    # PyTorch passes its default as if the program had chosen it, and that would hide the variable.
    is_default = timeout == dist.constants.default_pg_timeout
    settings = Settings.load(timeout=None if is_default else timeout.total_seconds())
    if options.global_ranks_in_group:  # PyTorch lists none for the default group
        comm = open_subgroup(options, settings)
    else:
        comm = connect(from_store(store, options.group_rank, size, settings), settings)
    # This is also a barrier: the store may live in rank 0, which must not leave while others still
    # read from it. The first call on a GPU would be too late, since it may be a message.
    cuda_comm = comm.split(0 if len(devices) > 1 and torch.cuda.device_count() else None)
    if cuda_comm and cuda_comm.size < size:  # so no collective can be on GPUs
        cuda_comm.close()
        cuda_comm = None
    return ProcessGroup(Sequences(comm, cuda_comm), devices, store)


def _chosen_devices() -> list[str]:
    backends = _compat.backend_of_each_device() or dict.fromkeys(DEVICES, NAME)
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
