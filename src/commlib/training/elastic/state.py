"""`State`: commits, and the check for host updates."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from commlib.communicator.group import await_devices
from commlib.errors import CommError
from commlib.training import basics
from commlib.training.compression import residuals
from commlib.training.elastic import frameworks
from commlib.training.elastic.calls import run_collective
from commlib.training.elastic.commits import CommitId, Commits
from commlib.training.elastic.errors import HostsUpdatedInterrupt
from commlib.training.process_sets import global_process_set


class State:
    """The base class of what training rolls back to after a rank failure.

    A subclass implements `save`, `restore` and `sync`. Most programs use `ObjectState`, or their
    framework's subclass of it.

    Args:
        bcast_object, get_rank: Accepted for compatibility with Horovod, and ignored.
    """

    def __init__(self, bcast_object: object = None, get_rank: object = None) -> None:
        self._commits = Commits()
        self._reset_callbacks: list[Callable[[], object]] = []
        self._snapshot: Any = None  # what `save` has made, if a subclass of ours made it

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Add functions to call whenever the ranks have changed.

        They run on the surviving ranks, before new ranks get the state. So they cannot
        communicate when there are new ranks.

        Args:
            callbacks: Functions that take no arguments.

        Raises:
            TypeError: One of them is not callable.
        """
        callbacks = list(callbacks)
        for callback in callbacks:
            if not callable(callback):
                raise TypeError(f"a reset callback must be callable, not {callback!r}")
        self._reset_callbacks += callbacks

    def commit(self) -> None:
        """Save the state in memory on all ranks, and check for host updates.

        Once it has returned on any rank, no failure rolls training back further.

        Raises:
            HostsUpdatedInterrupt: Hosts are waiting to join, or must leave. The commit counts.
            CommError: A rank has failed, or one of this process's collectives on a GPU was aborted.
        """
        if self._commit():
            raise HostsUpdatedInterrupt

    def check_host_updates(self) -> None:
        """Check for hosts that are waiting to join, or must leave. All ranks must call it.

        Raises:
            HostsUpdatedInterrupt: On all ranks, if there are such hosts.
            CommError: A rank has failed.
        """
        if _have_hosts_changed("state.check_host_updates()"):
            raise HostsUpdatedInterrupt

    def on_reset(self) -> None:
        """Call `reset` and the reset callbacks. `run` does so when the ranks have changed."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def save(self) -> None:
        """Copy the current values, on this rank only."""
        raise NotImplementedError(f"{type(self).__name__} must implement save()")

    def restore(self) -> None:
        """Go back to the values that were last saved, on this rank only."""
        raise NotImplementedError(f"{type(self).__name__} must implement restore()")

    def sync(self) -> None:
        """Give every rank the values of rank 0. All ranks must call it."""
        raise NotImplementedError(f"{type(self).__name__} must implement sync()")

    def reset(self) -> None:
        """Do nothing. A subclass may override it, to react to a change of the ranks."""

    # The rest is for `run`.

    def _has_custom_methods(self) -> bool:
        """Return whether a subclass has its own `save`, `restore` or `sync`."""
        return True

    def _sync_from(self, root: int, receivers: list[int]) -> None:
        self.sync()

    def _commit(self, commit_id: CommitId | None = None) -> bool:
        commit_id = commit_id or self._commits.next_id()
        frameworks.drain()
        _await_devices()
        self.save()
        self._commits.saved[commit_id] = self._snapshot, residuals.copy_all()
        have_changed = _have_hosts_changed("state.commit()", number=commit_id.number)
        self._commits.complete(commit_id)
        return have_changed

    def _roll_back(self, commit_id: CommitId) -> None:
        self._snapshot, copies = self._commits.saved[commit_id]
        self._commits.saved = {k: v for k, v in self._commits.saved.items() if k <= commit_id}
        residuals.restore_all(copies)
        self.restore()


def _await_devices() -> None:
    """Raise if a call on a GPU was aborted, since the values to be saved may be its results."""
    basics.await_devices()
    try:
        await_devices()
    except CommError as error:
        # It is another communicator's, and `run` recovers only from a negotiator's failure.
        global_process_set.negotiator().fail(error)
        raise


def _have_hosts_changed(name: str, **agreed: Any) -> bool:
    """The launcher's notice reaches the ranks at different times, so they must agree on it."""
    session = basics.session()
    has_changed = np.array(bool(session.is_running and session.driver and session.driver.changed))
    return bool(run_collective(name, lambda comm: comm.allreduce(has_changed, "max"), **agreed))
