"""`State`: commits and the check for new hosts, whatever it is that gets saved."""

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
    """What training goes back to after a failure. A subclass has `save`, `restore` and `sync`.

    `bcast_object` and `get_rank` are Horovod's, and are not needed.
    """

    def __init__(self, bcast_object: object = None, get_rank: object = None) -> None:
        self._commits = Commits()
        self._reset_callbacks: list[Callable[[], object]] = []
        self._snapshot: Any = None  # what `save` has made, if a subclass of ours made it

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have these called when the ranks have changed, before newcomers get the state."""
        callbacks = list(callbacks)
        for callback in callbacks:
            if not callable(callback):
                raise TypeError(f"a reset callback must be callable, not {callback!r}")
        self._reset_callbacks += callbacks

    def commit(self) -> None:
        """Save the state on all ranks, and then `check_host_updates`.

        It first waits for this process's collectives on a GPU, and raises if one was aborted.
        Once this has returned on any rank, no failure takes training further back.
        """
        if self._commit():
            raise HostsUpdatedInterrupt

    def check_host_updates(self) -> None:
        """Raise `HostsUpdatedInterrupt` on all ranks, if hosts wait to join or must leave."""
        if _have_hosts_changed("state.check_host_updates()"):
            raise HostsUpdatedInterrupt

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def save(self) -> None:
        """Copy the values, on this rank alone."""
        raise NotImplementedError(f"{type(self).__name__} must implement save()")

    def restore(self) -> None:
        """Go back to what was last saved, on this rank alone."""
        raise NotImplementedError(f"{type(self).__name__} must implement restore()")

    def sync(self) -> None:
        """Give every rank the values of rank 0."""
        raise NotImplementedError(f"{type(self).__name__} must implement sync()")

    def reset(self) -> None:
        """A subclass's own reset callback."""

    # The rest is for `run`.

    def _has_custom_methods(self) -> bool:
        """Tell whether a subclass keeps values where only its own methods reach them."""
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
        # Of another communicator. `run` recovers from the failures of the job's channels.
        global_process_set.negotiator().fail(error)
        raise


def _have_hosts_changed(name: str, **agreed: Any) -> bool:
    """The launcher's news reaches each rank at another moment, so they must agree on it."""
    session = basics.session()
    has_news = np.array(bool(session.is_running and session.line and session.line.changed))
    return bool(run_collective(name, lambda comm: comm.allreduce(has_news, "max"), **agreed))
