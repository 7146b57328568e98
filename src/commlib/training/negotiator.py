"""Negotiation: how the ranks of a process set find the operations that all have submitted."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from commlib._util.text import name_ranks
from commlib.communicator import Communicator
from commlib.communicator.privacy import PrivateGather
from commlib.errors import CommError, CommTimeoutError, MismatchError, PeerLostError
from commlib.training import signatures
from commlib.training.autotune import Tuner
from commlib.training.device_ops import HOST, DeviceOps, Tensor
from commlib.training.join import take_part
from commlib.training.lease import Lease
from commlib.training.mismatch import mismatch
from commlib.training.operation import Operation, T
from commlib.training.options import EngineOptions
from commlib.training.servers.client import ServerClient
from commlib.training.signatures import Signature
from commlib.training.stalls import list_keys
from commlib.training.tensor_table import JOIN, TensorTable
from commlib.training.timeline import Timeline

# The priority of an operation that may be withdrawn, to end a deadlock. It then raises `Postponed`.
POSTPONABLE = -(1 << 62)

# The series of the operations that have no name.
UNNAMED = "unnamed operation"

_TIMEOUT = "timeout"
_WITHDRAW = "withdraw"
_REJECTED = "a bad argument"
_INTERRUPTED = "an interrupt broke the job: call shutdown()"
# While no rank announces anything, rounds pause for a tenth of the idle time, up to this.
_LONGEST_PAUSE = 0.02
_SIGNAL_CHECK_SECONDS = 0.05


class Postponed(Exception):
    """Another rank waits for something else from this one. Submit the operation again later."""


class _ThreadCounter(threading.local):
    count = 0


# How many operations this thread has submitted, to any negotiator.
submissions = _ThreadCounter()


class Negotiator:
    """Runs a process set's operations in the same order on all ranks. Any thread may use it.

    A rank with pending operations enters a round: an allgather, on a private communicator, in which
    it announces the new ones. A caller that waits runs the rounds itself, and a background thread
    does when nobody waits.
    """

    def __init__(self, comm: Communicator, options: EngineOptions, timeline: Timeline) -> None:
        self.comm, self.options, self._timeline = comm, options, timeline
        self._gather = PrivateGather(comm, has_backend=comm.backend != "auto")
        self.rank, self.size = comm.rank, comm.size
        self.servers: ServerClient | None = None  # if set, sums go through them
        self.blocked_reason = ""  # why nothing may be submitted just now
        self.may_shrink = False  # if so, a rank failure leaves the communicator open
        self._is_halted = False
        self.tensor_table = TensorTable(comm.size)
        self.pending: dict[str, Operation[Any]] = {}
        self.rounds = 0  # completed so far
        self.uneven_joins = 0  # completed joins in which some rank missed an operation
        self._is_join_uneven = False  # some rank has missed an operation since the last join
        self.optimizer_numbers = itertools.count(1)
        self._unannounced: list[Operation[Any]] = []
        self._counters: dict[str, int] = {}
        # For taking part in the other ranks' operations after `join`.
        self._ops_by_device: Mapping[str, DeviceOps] = {}
        self._compressors: dict[Any, Any] = {}
        self.failure: BaseException | None = None
        self._idle_since = math.inf
        self.training_threads: set[int] = set()  # those that submit postponable operations
        self._awaited: Operation[Any] | None = None  # what one of those threads is waiting for
        self._tuner = Tuner(comm, options) if options.autotune else None
        # An operation's body may set it. It is dropped when what its holder has planned may change.
        self.lease: Lease | None = None
        self._is_lease_granted = False
        # The operation that the holder announced, and what that round gathered or raised.
        self._unfinished_round: tuple[Operation[Any], bytes | BaseException] | None = None

        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)  # for callers
        self._has_work = threading.Condition(self._lock)  # for the background thread
        self._running = False
        self._waiting_callers = 0
        self._thread: threading.Thread | None = None

    def next_key(self, series: str) -> str:
        """Name an operation that has no name, by counting."""
        with self._lock:
            self._revoke_lease()
            number = self._counters[series] = self._counters.get(series, 0) + 1
        return f"{series} #{number}"

    def submit(
        self,
        signature: Signature,
        body: Callable[[Communicator], T],
        device_ops: DeviceOps = HOST,
        tensors: Sequence[Tensor] = (),
    ) -> Operation[T]:
        if self.blocked_reason:
            raise CommError(self.blocked_reason)
        operation = Operation(self, signature, body, device_ops, tensors)
        submissions.count += 1  # only now, since the caller rejects after an earlier failure
        if (earlier := self.pending.get(signature.key)) and earlier.signature.kind == _REJECTED:
            self.run_until_done(earlier)  # its caller has no handle to wait for
        with self._lock:
            self._revoke_lease()
            if self.failure:
                raise self.failure.with_traceback(None)
            if self.pending.setdefault(signature.key, operation) is not operation:
                raise ValueError(
                    f"{signature.key} is still in flight: wait for it, or use another name"
                )
            self._unannounced.append(operation)
            if self._waiting_callers:
                self._changed.notify_all()
        return operation

    def resume(
        self,
        signature: Signature,
        body: Callable[[Communicator], T],
        gathered: bytes | BaseException,
    ) -> Operation[T]:
        """Submit an operation that the lease's holder has announced, in a round that it began."""
        operation = Operation(self, signature, body, HOST, ())
        with self._lock:
            self._revoke_lease()
            if self.failure:
                raise self.failure.with_traceback(None)
            if self.pending.setdefault(signature.key, operation) is not operation:
                raise ValueError(f"{signature.key} was submitted by two threads at once")
            self._unfinished_round = operation, gathered
        return operation

    def revoke_lease(self) -> None:
        """Have the next operation of the lease's holder go through `submit`."""
        with self._lock:
            self._revoke_lease()

    def unfinished(self) -> list[Operation[Any]]:
        """Return the pending operations, and the one that the lease's holder is running."""
        lease = self.lease
        leased = lease.operation() if lease else None
        return [*list(self.pending.values()), *([leased] if leased else [])]

    def reject(self, key: str, error: BaseException) -> None:
        """Make the other ranks' operation `key` fail, and not match this rank's next one."""
        signature = Signature(key, 0, _REJECTED, "cpu", (("error", str(error) or repr(error)),), ())
        # If the negotiator has failed or the name is taken, the caller's own error says enough.
        with contextlib.suppress(CommError, ValueError):
            self.submit(signature, lambda _: None).in_background()

    def join(self, ops_by_device: Mapping[str, DeviceOps]) -> Operation[int]:
        self._ops_by_device = ops_by_device
        return self.submit(Signature(JOIN, -math.inf, JOIN, "cpu", (), ()), lambda _: 0)

    def await_device(self) -> None:
        """Wait for the operations that are queued on a GPU, and raise if any was ever aborted."""
        try:
            self.comm._await_device()
        except CommError as error:
            self.fail(error)
            raise

    def fail(self, error: CommError) -> None:
        """Fail all calls from now on, with an error that was found outside a round."""
        self._break(error)
        self._stop_rounds()

    def interrupt(self) -> None:
        """Fail all calls from now on, as an interrupt during a wait does."""
        self.fail(CommError(_INTERRUPTED))

    def halt(self, error: BaseException) -> None:
        """Fail all calls from now on, and leave the communicator to the caller."""
        with self._lock:
            self.failure, self._is_halted = self.failure or error, True
            self._revoke_lease()
        self._stop_rounds()

    def close(self, error: BaseException) -> None:
        """Fail the pending operations, and close the communicator."""
        with self._lock:
            self.failure = self.failure or error
            self._revoke_lease()
            self._has_work.notify()
        try:
            if self.servers:
                self.servers.close()
            self.comm.close()  # which raises if results on a GPU were aborted unnoticed
        finally:
            self._stop_rounds()
            if self._thread and self._thread is not threading.current_thread():
                self._thread.join(5)
            if lease := self.lease:
                lease.wait_until_unused(5)

    # Running rounds, on a caller's thread or in the background.

    def wake(self) -> None:
        try:
            with self._lock:
                if self._thread is None and not self.failure:
                    thread = threading.Thread(
                        target=self._background_loop, name="commlib-rounds", daemon=True
                    )
                    thread.start()
                    self._thread = thread
                self._has_work.notify()
        except (RuntimeError, MemoryError) as error:
            # An operation is queued, and its caller gets no handle with which to wait for it.
            failure = CommError(f"cannot start the thread commlib-rounds: {error}")
            self.close(failure)
            raise failure from error

    def _background_loop(self) -> None:
        while True:
            with self._lock:
                while not self.failure and (
                    self._running or self._waiting_callers or not self.pending
                ):
                    self._has_work.wait()
                if self.failure:
                    return
                self._running = True
            self._run_round()

    def run_until_done(self, operation: Operation[Any]) -> None:
        if threading.get_ident() in self.training_threads:
            self._awaited = operation
        try:
            while True:
                with self._lock:
                    while self._running and not operation.done:
                        self._sleep(None)
                    if operation.done:
                        return
                    self._running = True
                self._run_round()
        except BaseException:
            # Also between rounds, so that an interrupt's effect does not depend on its timing.
            self._break(CommError(_INTERRUPTED))
            raise
        finally:
            if self._awaited is operation:
                self._awaited = None
            if self.pending:
                self.wake()

    def _sleep(self, seconds: float | None) -> None:
        self._waiting_callers += 1
        try:
            self._changed.wait(seconds)
        finally:
            self._waiting_callers -= 1

    def _run_round(self) -> None:
        try:
            self._negotiate()
        except Exception as error:
            self._break(
                self._with_pending_keys(self.servers.explain(error) if self.servers else error)
            )
        except BaseException:
            self._break(CommError(_INTERRUPTED))
            raise
        finally:
            with self._lock:
                self._running = False
                if self.failure:
                    self._fail_pending()
                elif self.lease:
                    self._grant_lease(self.lease)
                if self._waiting_callers:
                    self._changed.notify_all()

    def _break(self, error: BaseException) -> None:
        with self._lock:
            self.failure = self.failure or error
            self._revoke_lease()
            # Closing is how the other ranks find out, but they detect a rank failure themselves.
            stays_open = self.may_shrink and isinstance(error, PeerLostError) and not self.servers
            if stays_open or self._is_halted:
                return
        with contextlib.suppress(CommError):  # every caller gets `error`
            self.comm.close()
        if self.servers:
            self.servers.close()

    def _stop_rounds(self) -> None:
        """Call it after setting `failure`. A round in progress fails the rest when it ends."""
        with self._lock:
            self._has_work.notify()
            if not self._running:
                self._fail_pending()

    def _fail_pending(self) -> None:
        while self.pending:
            self.pending.popitem()[1].finish(self.failure)
        self._unannounced.clear()
        self._unfinished_round = None
        self._changed.notify_all()

    def _with_pending_keys(self, error: Exception) -> Exception:
        if isinstance(error, CommError) and self.pending:
            error.args = (f"{error}\nThis rank was waiting for {list_keys(list(self.pending))}.",)
        return error

    # The lease. Call these two with the lock.

    def _grant_lease(self, lease: Lease) -> None:
        is_watched = self._timeline.is_open or (self._tuner and not self._tuner.is_done)
        is_idle = not (self.pending or self.tensor_table.entries or self.blocked_reason)
        if is_idle and not is_watched:
            lease.grant(self._counters.get(UNNAMED, 0))
            self._is_lease_granted = True

    def _revoke_lease(self) -> None:
        if self.lease and self._is_lease_granted:
            self._counters[UNNAMED], self._is_lease_granted = self.lease.revoke(), False

    # One round.

    def _exchange(self) -> tuple[list[Operation[Any]], bytes, bytes]:
        """Return the operations that this rank announces, its bytes, and those of all ranks."""
        while self.lease and not self.lease.wait_until_unused(_SIGNAL_CHECK_SECONDS):
            pass  # the holder's calls end by the communicator's timeout
        if self._unfinished_round:
            (operation, gathered), self._unfinished_round = self._unfinished_round, None
            if isinstance(gathered, BaseException):
                raise gathered
            return [operation], signatures.encode([operation.signature]), gathered
        with self._lock:
            new, self._unannounced = self._unannounced, []
        announcing = [operation.signature for operation in new]
        mine = signatures.encode(
            announcing or self._withdrawal_requests() or self._timeout_notices()
        )
        return new, mine, self._gather(mine)

    def _negotiate(self) -> None:
        new, mine, gathered = self._exchange()
        self.rounds += 1
        if self._timeline.is_open:
            self._timeline.mark_cycle()
        # The fast path: all ranks announce the same single operation.
        if len(new) == 1 and not self.tensor_table.entries and gathered == mine * self.size:
            self._idle_since = math.inf
            if new[0].signature.key != JOIN:
                return self._run(new[0])

        has_changes, withdrawn, timeout = False, [], None
        for rank, announced in enumerate(signatures.decode(gathered)):
            for signature in announced:
                if signature.kind == _TIMEOUT:
                    timeout = timeout or signature
                    continue
                if signature.kind == _WITHDRAW:
                    withdrawn.append(signature.key)
                else:
                    self.tensor_table.record(rank, signature)
                has_changes = True
        if not has_changes:
            if timeout:  # ignored if another rank made progress in the same round
                raise CommTimeoutError(timeout.key, list(timeout.arguments[0][1]))
            return self._pause()
        self._idle_since = math.inf
        for entry in self.tensor_table.take_ready():
            self._run_ready(entry)
        for key in withdrawn:
            if self.rank in self.tensor_table.withdraw(key, POSTPONABLE):
                self._finish(self.pending[key], Postponed())

    def _pause(self) -> None:
        now = time.monotonic()
        self._idle_since = min(self._idle_since, now)
        with self._lock:
            if not self._unannounced:
                self._sleep(min((now - self._idle_since) / 10, _LONGEST_PAUSE))

    def _withdrawal_requests(self) -> list[Signature]:
        """Break a deadlock: ask the ranks that this one waits for to postpone their operation."""
        if (awaited := self._awaited) is None or awaited.done:
            return []
        mine = awaited.signature
        late = self.tensor_table.missing(mine.key)
        return [
            Signature(key, 0, _WITHDRAW, "cpu", (), ())
            for key, entry in self.tensor_table.entries.items()
            if any(entry[rank].priority == POSTPONABLE for rank in late if rank in entry)
            and self.rank in self.tensor_table.missing(key)
            # If both are postponable, the earlier optimizer's is withdrawn.
            and (mine.priority != POSTPONABLE or (len(key), key) < (len(mine.key), mine.key))
        ]

    def _timeout_notices(self) -> list[Signature]:
        """The core's timeout never fires if all ranks run rounds, but for different operations."""
        key = next((key for key in list(self.pending) if key != JOIN), None)
        if key is None or time.monotonic() - self._idle_since < self.options.timeout:
            return []
        ranks = self.tensor_table.missing(key)
        message = f"timed out after {self.options.timeout:g} s waiting for {name_ranks(ranks)} "
        message += f"to submit {key}"
        return [Signature(message, 0, _TIMEOUT, "cpu", (("ranks", tuple(ranks)),), ())]

    def _run_ready(self, entry: dict[int, Signature]) -> None:
        first = next(iter(entry.values()))
        operation = self.pending[first.key] if self.rank in entry else None
        error = self._mismatch_in(first, entry)
        self._is_join_uneven |= len(entry) < self.size
        if operation is None:
            if not error:
                take_part(
                    first,
                    self.comm,
                    self._ops_by_device,
                    self.options,
                    self._compressors,
                    self.servers,
                )
                self._tune(first)
        elif error:
            self._finish(operation, error)
        elif first.key == JOIN:
            # The ranks that joined early have not counted the unnamed operations since.
            self._counters.clear()
            self._compressors.clear()
            self.lease = None
            self.uneven_joins += self._is_join_uneven
            self._is_join_uneven = False
            operation.resolve(next(reversed(entry)))
            self._finish(operation, None)
        else:
            self._run(operation)

    def _mismatch_in(self, first: Signature, entry: dict[int, Signature]) -> MismatchError | None:
        if not all(first.agrees_with(other) for other in entry.values()):
            entry = signatures.comparable(entry)
            one, *others = entry.values()
            if not all(one.agrees_with(other) for other in others):
                return mismatch(entry)
        if len(entry) == self.size or first.kind == "allreduce":
            return None
        joined = name_ranks(rank for rank in range(self.size) if rank not in entry)
        return MismatchError(
            f"{first.key} cannot run, because {joined} called join(): only allreduce can"
        )

    def _run(self, operation: Operation[Any]) -> None:
        started = time.monotonic()
        failure = None
        try:
            operation.run(self.comm)
        except Exception as error:
            if isinstance(error, CommError | MemoryError) and not isinstance(error, MismatchError):
                raise
            # The ranks should still be synchronized. If not, the next round detects it.
            error.add_note(f"in {operation.signature.key}")
            failure = error
        if self._timeline.is_open:
            self._timeline.record(operation.signature, operation.submitted, started)
        # While the caller still waits, so that it cannot leave the job in the middle of this.
        self._tune(operation.signature)
        self._finish(operation, failure)

    def _tune(self, signature: Signature) -> None:
        if self._tuner:
            options = self._tuner.after(signature)
            if options is not self.options:
                self.options, self.lease = options, None

    def _finish(self, operation: Operation[Any], error: BaseException | None) -> None:
        with self._lock:
            del self.pending[operation.signature.key]
            operation.finish(error)
            if self._waiting_callers:
                self._changed.notify_all()
