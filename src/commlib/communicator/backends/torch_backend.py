"""The torch.distributed back end of a kind of device, apart from the user's process groups."""

import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commlib.communicator.backends import _compat
from commlib.communicator.backends.interface import Allgather, BackendConfig, Flat, Poll
from commlib.errors import CommError

_LONGEST_TIMEOUT = 30 * 86400.0

# A back end's destructor waits for its threads, which may be stuck on a frozen peer.
_abandoned: list[object] = []


def backend_for(device_type: str) -> str:
    """Return the name of the back end that PyTorch has for a kind of device."""
    name = dist.Backend.default_device_backend_map.get(device_type) if dist.is_available() else None
    if name is None or not (_compat.registered_backend(name) or _built_in(name)):
        wanted = f"{name} back end" if name else "torch.distributed back end"
        raise CommError(f"this PyTorch has no {wanted}, which tensors on {device_type} need")
    return str(name)


class TorchBackend:
    def __init__(
        self, device_type: str, rank: int, allgather: Allgather, config: BackendConfig
    ) -> None:
        name = backend_for(device_type)
        timeout = timedelta(seconds=min(config.timeout, _LONGEST_TIMEOUT))
        self._store, size = _connect_store(rank, allgather, config.address, timeout)
        self._backend = _create(name, self._store, rank, size, config.address, timeout)

    def allreduce(self, data: Flat, op: str) -> Poll:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
        return _poll(self._backend.allreduce([_tensor(data)], options))

    def broadcast(self, data: Flat, root: int) -> Poll:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return _poll(self._backend.broadcast([_tensor(data)], options))

    def allgather(self, source: Flat, target: Flat) -> Poll:
        tensors, options = (_tensor(target), _tensor(source)), c10d.AllgatherOptions()
        return _poll(_compat.allgather_base(self._backend, *tensors, options))

    def alltoall(
        self, source: Flat, sent: Sequence[int], target: Flat, received: Sequence[int]
    ) -> Poll:
        tensors, options = (_tensor(target), _tensor(source)), dist.AllToAllOptions()
        return _poll(self._backend.alltoall_base(*tensors, list(received), list(sent), options))

    def close(self, abandoned: Poll | None) -> None:
        if abandoned:
            _abandoned.append((self._backend, abandoned))
        if end := getattr(self._backend, "abort" if abandoned else "shutdown", None):
            end()


def _built_in(name: str) -> Any:
    return getattr(c10d, f"ProcessGroup{'Gloo' if name == 'gloo' else name.upper()}", None)


def _connect_store(
    rank: int, allgather: Allgather, address: str, timeout: timedelta
) -> tuple[Any, int]:
    """Return a store that rank 0 serves on the job's own address, and the number of ranks."""
    if rank != 0:
        addresses = allgather(b"")
        host, _, port = addresses[0].decode().rpartition(" ")
        return dist.TCPStore(host, int(port), timeout=timeout), len(addresses)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    own_port = listener.getsockname()[1]
    store = dist.TCPStore(
        address,
        own_port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.10",  # That of 2.7 refuses a socket that is given to it.
    )
    return store, len(allgather(f"{address} {own_port}".encode()))


def _create(name: str, store: Any, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    if plugin := _compat.registered_backend(name):
        if not plugin.extended_api:
            return plugin.creator_fn(store, rank, size, timeout)
        given = _compat.extended_options()
        given.store, given.group_rank, given.group_size, given.timeout = store, rank, size, timeout
        given.group_id = f"commlib-{store.port}"
        return plugin.creator_fn(given, None)
    kind = _built_in(name)
    return kind(store, rank, size, _compat.built_in_options(kind, name, address, timeout))


def _tensor(data: Flat) -> torch.Tensor:
    if not isinstance(data, np.ndarray):
        return data
    if not data.flags.writeable:  # which PyTorch warns of, although this one is only read
        data = data.copy()
    if data.dtype.name == "bfloat16":
        return torch.from_numpy(data.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(data)


def _poll(work: Any) -> Poll:
    def poll() -> bool:
        if not work.is_completed():
            return False
        work.wait()  # raises its failure
        return True

    return poll
