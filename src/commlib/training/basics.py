"""The part of Horovod's API that needs no tensor. Every adapter exports all of it."""

import atexit
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from commlib import _core
from commlib.training import collectives
from commlib.training.process_sets import (
    NOT_INITIALIZED,
    ProcessSet,
    global_process_set,
    note_query,
)
from commlib.training.reduction import ReduceOp
from commlib.training.rejection import rejects_on_failure
from commlib.training.session import Session

__all__ = [
    "Adasum", "Average", "Max", "Min", "ProcessSet", "Product", "Sum",
    "add_process_set", "allgather_object", "barrier", "broadcast_object", "ccl_built",
    "cross_rank", "cross_size", "cuda_built", "ddl_built", "global_process_set", "gloo_built",
    "gloo_enabled", "init", "is_homogeneous", "is_initialized", "local_rank", "local_size",
    "mpi_built", "mpi_enabled", "mpi_threads_supported", "nccl_built", "rank",
    "remove_process_set", "rocm_built", "shutdown", "size", "start_timeline", "stop_timeline",
]  # fmt: skip

Average, Sum, Adasum, Min, Max, Product = ReduceOp

_session: Session | None = None
_lock = threading.RLock()


def session() -> Session:
    if _session is None:
        raise ValueError(NOT_INITIALIZED)
    note_query()
    return _session


def await_devices() -> None:
    """Wait for the job's operations on a GPU, and raise if any was ever aborted.

    An optimizer calls it before it changes the weights. Any process set may have fed its gradients.
    """
    if _session is not None and _session.pid == os.getpid():
        for _, negotiator in _session.sets.negotiators():
            negotiator.await_device()


def init(
    comm: Sequence[int] | Any = None,
    process_sets: Sequence[ProcessSet] | Literal["dynamic"] | None = None,
) -> None:
    """Meet the other ranks. Calling it again does nothing, until `shutdown`.

    `comm` narrows the job to a list of its ranks, or names an mpi4py communicator.
    """
    global _session
    # Sets can always be added later, which Horovod wants to be told.
    sets = () if process_sets is None or process_sets == "dynamic" else list(process_sets)
    if not all(isinstance(each, ProcessSet) for each in sets):
        raise ValueError(f"process_sets must be 'dynamic' or ProcessSets, not {process_sets!r}")
    with _lock:
        if _session is not None:
            return
        _session = Session(comm)
        try:
            for each in sets:
                if isinstance(each, ProcessSet) and each is not global_process_set:
                    _session.sets.add(each)
            if path := _session.options.timeline:
                start_timeline(path, _session.options.mark_cycles)
        except BaseException:
            shutdown()
            raise


@atexit.register
def shutdown() -> None:
    """Leave the job. Operations that are not done fail."""
    global _session
    with _lock:
        ending, _session = _session, None
        # A forked child has none of the threads, and perhaps a lock that one of them held.
        if ending is not None and ending.pid == os.getpid():
            ending.close()


def is_initialized() -> bool:
    return _session is not None


def rank() -> int:
    return session().rank


def size() -> int:
    return session().size


def local_rank() -> int:
    return session().local_rank


def local_size() -> int:
    return session().local_size


def cross_rank() -> int:
    """Return this rank's number among those with its local rank."""
    return session().cross_rank


def cross_size() -> int:
    return session().cross_size


def is_homogeneous() -> bool:
    """Tell whether every host has the same number of ranks."""
    return session().is_homogeneous


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """All ranks of the job call it, with the same ranks."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    session().sets.add(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """All ranks of the job call it. Return False for the global set, or one that was not added."""
    return session().sets.remove(process_set)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    collectives.barrier(process_set).wait()


@rejects_on_failure("broadcast_object")
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    return collectives.broadcast_object(obj, root_rank, name, process_set).wait()


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    return collectives.allgather_object(obj, name, process_set).wait()


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Have rank 0 write a trace of its operations."""
    if session().rank == 0:
        session().timeline.open(file_path, mark_cycles)


def stop_timeline() -> None:
    session().timeline.close()


def cuda_built() -> bool:
    """Tell whether the CUDA plugin is installed, and loads."""
    return _core.check_plugin("cuda")[0] is not None


def mpi_threads_supported() -> bool:
    """Tell whether a script may use mpi4py beside commlib, which it always may."""
    return True


def _not_used(verbose: bool = False) -> bool:
    """commlib does not use this library."""
    return False


nccl_built = cuda_built
mpi_built = mpi_enabled = gloo_built = gloo_enabled = _not_used
ccl_built = ddl_built = rocm_built = _not_used
