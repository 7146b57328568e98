"""The part of Horovod's API that needs no tensor. Every adapter exports all of it."""

import atexit
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from commlib import _core
from commlib._util import cleanup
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
# Each ends what an adapter has left from before a new session, whichever adapter starts that.
before_init: list[Callable[[], None]] = []


def session() -> Session:
    """Return the current session, or raise `ValueError` before `init`."""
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


def break_after_interrupt() -> None:
    """Fail the job's operations from now on, and wake the threads and ranks that wait for them."""
    if _session is not None and _session.pid == os.getpid():
        for _, negotiator in _session.sets.negotiators():
            negotiator.interrupt()


def init(
    comm: Sequence[int] | Any = None,
    process_sets: Sequence[ProcessSet] | Literal["dynamic"] | None = None,
) -> None:
    """Connect to the other ranks. Calling it again does nothing, until `shutdown`.

    Args:
        comm: A list of ranks or an mpi4py communicator, to train on only those ranks. With a list,
            every rank of the job calls `init`, each with a list that contains itself.
        process_sets: Process sets to add at once, the same on all ranks. "dynamic" is accepted
            and has no effect, since sets can always be added later.

    Raises:
        ValueError: An argument or an environment variable is not valid.
        CommError: The ranks could not connect.
    """
    global _session
    # Horovod needs "dynamic" to add sets later. Here that always works.
    sets = () if process_sets is None or process_sets == "dynamic" else list(process_sets)
    if not all(isinstance(each, ProcessSet) for each in sets):
        raise ValueError(f"process_sets must be 'dynamic' or ProcessSets, not {process_sets!r}")
    with _lock:
        if _session is not None:
            return
        for finish in before_init:
            finish()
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
    """Leave the job. Operations that have not finished fail. It also runs at exit.

    Raises:
        CommError: An operation on a GPU was aborted, and no earlier call has reported that.
    """
    global _session
    with _lock:
        ending, _session = _session, None
        # A forked child has none of the threads, and perhaps a lock that one of them held.
        if ending is not None and ending.pid == os.getpid():
            ending.close()


cleanup.register(shutdown)


def is_initialized() -> bool:
    """Return whether `init` has been called, with no `shutdown` since."""
    return _session is not None


def rank() -> int:
    """Return this process's rank, from 0 to `size() - 1`.

    Raises:
        ValueError: `init` has not been called.
    """
    return session().rank


def size() -> int:
    """Return the number of ranks. Parameter servers do not count.

    Raises:
        ValueError: `init` has not been called.
    """
    return session().size


def local_rank() -> int:
    """Return this rank's number on its host. An elastic reset does not change it.

    Raises:
        ValueError: `init` has not been called.
    """
    return session().local_rank


def local_size() -> int:
    """Return the number of ranks on this host.

    Raises:
        ValueError: `init` has not been called.
    """
    return session().local_size


def cross_rank() -> int:
    """Return this rank's number among the ranks that have the same local rank.

    Raises:
        ValueError: `init` has not been called.
    """
    return session().cross_rank


def cross_size() -> int:
    """Return the number of ranks that have this rank's local rank.

    Raises:
        ValueError: `init` has not been called.
    """
    return session().cross_size


def is_homogeneous() -> bool:
    """Return whether every host has the same number of ranks.

    Raises:
        ValueError: `init` has not been called.
    """
    return session().is_homogeneous


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Add a process set. All ranks of the job must call it, with the same ranks.

    Args:
        process_set: A `ProcessSet`, or the ranks for a new one.

    Returns:
        The process set, ready for use.

    Raises:
        ValueError: A rank is repeated or does not exist, or a set of these ranks exists already.
        MismatchError: The ranks passed different sets.
    """
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    session().sets.add(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Remove a process set. All ranks of the job must call it.

    Args:
        process_set: The set to remove. Its unfinished operations fail.

    Returns:
        Whether it was removed: False for the global set, and for one that was not added.

    Raises:
        MismatchError: The ranks passed different sets.
    """
    return session().sets.remove(process_set)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank of the process set has called `barrier`.

    Args:
        process_set: The ranks that take part.

    Raises:
        PeerLostError: A rank has died or left.
        CommTimeoutError: A rank did not make the call in time.
    """
    collectives.barrier(process_set).wait()


@rejects_on_failure("broadcast_object")
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send a Python object from one rank to all.

    Args:
        obj: A picklable object. Only the root's is used.
        root_rank: The sender's rank in the job, whatever the process set.
        name: Matches the call with the other ranks'. Calls without a name match by their order.
        process_set: The ranks that take part.

    Returns:
        The root's object.

    Raises:
        TypeError: On the root, if the object cannot be pickled.
        ValueError: The root is not in the process set.
        MismatchError: The ranks disagree on the call, or another rank passed a bad argument.
        PeerLostError: A rank has died or left.
        CommTimeoutError: A rank did not make the call in time.
    """
    return collectives.broadcast_object(obj, root_rank, name, process_set).wait()


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Collect a Python object from every rank.

    Args:
        obj: This rank's object, which must be picklable.
        name: Matches the call with the other ranks'. Calls without a name match by their order.
        process_set: The ranks that take part.

    Returns:
        Every rank's object, in rank order.

    Raises:
        TypeError: The object cannot be pickled.
        MismatchError: The ranks disagree on the call, or another rank passed a bad argument.
        PeerLostError: A rank has died or left.
        CommTimeoutError: A rank did not make the call in time.
    """
    return collectives.allgather_object(obj, name, process_set).wait()


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Have rank 0 write a trace of its operations, in Chrome's JSON format.

    Args:
        file_path: The file to write. A timeline that is being written is closed first.
        mark_cycles: Whether to mark each negotiation round in the trace.

    Raises:
        OSError: On rank 0, if the file cannot be written.
    """
    if session().rank == 0:
        session().timeline.open(file_path, mark_cycles)
        for _, negotiator in session().sets.negotiators():
            negotiator.revoke_lease()


def stop_timeline() -> None:
    """Finish and close the timeline's file, if one is being written."""
    session().timeline.close()


def cuda_built() -> bool:
    """Return whether the CUDA plugin is installed and can be loaded."""
    return _core.check_plugin("cuda")[0] is not None


def mpi_threads_supported() -> bool:
    """Return True: a script may always use mpi4py beside commlib."""
    return True


def _not_used(verbose: bool = False) -> bool:
    """Return False: the training API does not use this library.

    Args:
        verbose: Accepted for compatibility with Horovod, and ignored.
    """
    return False


nccl_built = cuda_built
mpi_built = mpi_enabled = gloo_built = gloo_enabled = _not_used
ccl_built = ddl_built = rocm_built = _not_used
