"""Reducing a model's gradients while the backward pass still runs.

A gradient gets its bucket at the end of the first step in which it exists, and keeps it unless
autotuning changes the threshold. From then on a bucket is sent as soon as it is full. Ranks may
send it at different times, but its contents depend only on `GradientUsage`, so timing cannot change
the result.
"""

import functools
import threading
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field

from commlib.training import collectives, lossy
from commlib.training.buckets import Bucket, Gradient, plan
from commlib.training.compression import LossyCompressor
from commlib.training.device_ops import Tensor
from commlib.training.gradient_usage import GradientUsage, RankFlags, UsageSummary
from commlib.training.negotiator import Negotiator, Postponed
from commlib.training.operation import Operation
from commlib.training.process_sets import ProcessSet, global_process_set
from commlib.training.reduction import ReduceOp

# Returns the tensors to send for a bucket, and a function that writes their reduction back to it.
Encoder = Callable[[Bucket], tuple[list[Tensor], Callable[[list[Tensor]], None]]]


@dataclass
class _Step:
    passes: dict[Gradient, int] = field(default_factory=dict)  # in the order of arrival
    awaited: dict[Bucket, set[Gradient]] = field(default_factory=dict)
    sent: dict[Bucket, Callable[[], object]] = field(default_factory=dict)  # each with its wait
    final: list[Gradient] = field(default_factory=list)  # that have had their last pass
    ended_passes: int = 0
    opened: set[Bucket] = field(default_factory=set)
    absent: set[Gradient] = field(default_factory=set)  # sent as zeros


class Reducer:
    """Reduces one optimizer's gradients, in buckets.

    Reducers are numbered, so the ranks of a process set must make them in the same order. One that
    was made before `init`, or before its process set was added, is numbered at its first `finish`.
    """

    def __init__(
        self,
        *,
        op: ReduceOp = ReduceOp.Average,
        prescale: float = 1.0,
        postscale: float = 1.0,
        passes_per_step: int = 1,
        bucket_count: int = 0,
        encode: Encoder | None = None,
        compressor: LossyCompressor | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        self.passes_per_step = passes_per_step
        self.op, self._prescale, self._postscale = op, prescale, postscale
        self._bucket_count, self._encode, self._process_set = bucket_count, encode, process_set
        self._compressor = compressor
        # Not the label of `self`, or the compressor would keep the buckets alive.
        self._label = compressor.label(object()) if compressor else ""
        self._number: int | None = None
        self._usage: GradientUsage | None = None
        self._has_new_usage = False
        self._negotiator: Negotiator | None = None
        self._buckets: dict[Bucket, int] = {}  # with their numbers
        self._bucket_of: dict[Gradient, Bucket] = {}
        self._threshold: int | None = None  # the one that the buckets were planned with
        self._step = _Step()
        if self.has_peers():
            self._register()

    @property
    def name(self) -> str:
        return f"optimizer {self._number}"

    @property
    def is_numbered(self) -> bool:
        """Return whether it has been numbered since the last `init` or elastic reset."""
        return self.has_peers() and self._number is not None

    @property
    def is_due(self) -> bool:
        """Whether some gradient has had its last pass, so that only `finish` may touch it."""
        return self.has_peers() and bool(self._step.final or self._step.sent)

    @property
    def is_idempotent(self) -> bool:
        """Return whether a gradient that has been reduced may be added to and reduced again.

        While some ranks have joined, the adapter must first divide it by `active_fraction`.
        """
        return self.op == ReduceOp.Average and self._compressor is None

    def can_precede(self, other: "Reducer") -> bool:
        """Return whether `other` gives the same result if this has reduced the gradients first."""
        is_alike = self._process_set is other._process_set
        return is_alike and self.is_idempotent and other.is_idempotent

    def has_sent(self, gradient: Gradient) -> bool:
        """Return whether the reduction of its bucket has begun, and may be writing to it."""
        return self._bucket_of.get(gradient) in self._step.sent

    def record_order(self, gradient: Gradient) -> None:
        """Learn the order of arrival, but leave this gradient alone until `finish`."""
        if self.has_peers():
            self._step.passes.setdefault(gradient, 0)

    def on_gradient(self, gradient: Gradient, *, may_send: bool = True) -> None:
        """A backward pass has added to this gradient."""
        if not self.has_peers():
            return
        step, bucket = self._step, self._bucket_of.get(gradient) if may_send else None
        passes = step.passes[gradient] = step.passes.get(gradient, 0) + 1
        if passes > self.passes_per_step or bucket in step.sent:
            # Horovod raises this type.
            raise AssertionError(
                f"the gradient of {gradient.name} was computed more often than "
                f"backward_passes_per_step={self.passes_per_step} allows: raise that, or call "
                "step() or synchronize() between the backward passes"
            )
        if bucket is not None:
            if bucket not in step.opened:
                self._open(bucket)
            # At once, while it is in the cache, and so that its memory serves the next gradient.
            gradient.collect()
        if passes < self.passes_per_step:
            return
        step.final.append(gradient)
        if bucket is None:
            return
        if (awaited := step.awaited.get(bucket)) is None:
            awaited = step.awaited[bucket] = {each for each in bucket.members if each.is_expected()}
        awaited.discard(gradient)
        if not awaited:
            self._send(bucket, staged=set(step.final)).in_background()

    def end_pass(self) -> bool:
        """A backward pass has ended. Tell whether it was the step's last."""
        if not self.has_peers():
            return False
        self._step.ended_passes += 1
        return self._step.ended_passes >= self.passes_per_step or self.is_due

    def forget_passes(self) -> None:
        """Count a step's passes from the start, unless it `is_due`."""
        if not self.is_due:
            self._begin_step()

    def finish(
        self, gradients: Sequence[Gradient], flags: RankFlags, may_postpone: bool = False
    ) -> UsageSummary | None:
        """Reduce what is left of `gradients`, and wait for it all. Without peers, return None.

        A gradient that exists on some ranks counts as zeros on the others. One that exists on no
        rank stays absent, as it would in a single process.

        If no rank has new gradients, nothing is reduced. Nor is anything if the summary is not
        `is_complete`: a rank could still add to a gradient that cannot be reduced twice. The step
        then goes on.

        With `may_postpone`, it raises `Postponed` if a rank that it waits for is waiting for
        something else from this one. The reduction then `is_due`, and a later call ends it.
        """
        if self._process_set.included() is None:
            self._process_set.negotiator()  # which explains why it cannot be used
        if not self.has_peers():
            return None
        self._register()
        if self._usage is None or gradients != self._usage.gradients:
            self._usage = GradientUsage(self.name, list(gradients), self._process_set)
            self._has_new_usage = True
        try:
            summary = self._finish(self._usage, flags, may_postpone)
        except Postponed:
            raise
        except BaseException:
            self._begin_step()
            raise
        if not summary.is_complete:
            return summary
        self._begin_step()
        if self._has_new_usage:
            current, self._has_new_usage = set(gradients), False
            self._drop([bucket for bucket in self._buckets if current.isdisjoint(bucket.members)])
        return summary

    def _register(self) -> None:
        negotiator = self._process_set.negotiator()
        self._number = self._number or next(negotiator.optimizer_numbers)
        negotiator.training_threads.add(threading.get_ident())

    def _begin_step(self) -> None:
        for bucket in self._step.opened:
            bucket.close()
        self._step = _Step()

    def _open(self, bucket: Bucket) -> None:
        self._step.opened.add(bucket)
        bucket.open()

    def _finish(self, usage: GradientUsage, flags: RankFlags, may_postpone: bool) -> UsageSummary:
        step, gradients = self._step, usage.gradients
        axes = [self._sparse_axes(gradient) for gradient in gradients]
        incomplete: set[Gradient] = set()
        if not flags.is_closing and len(step.final) < len(gradients):
            incomplete = {each for each in gradients if each.is_expected()}.difference(step.final)
        if flags.has_new_gradients and not incomplete:  # Negotiate them in the same round.
            pairs = zip(gradients, axes, strict=True)
            self._send_buckets_of(gradient for gradient, mine in pairs if mine is not None)
        flags = flags._replace(could_add=bool(incomplete))
        summary = usage.exchange(
            axes, step.passes, () if self.is_idempotent else incomplete, flags, may_postpone
        )
        active_fraction, ranks, threshold, used, is_complete = summary
        are_all_active = active_fraction == 1
        if not (ranks.has_new_gradients and is_complete):
            return summary

        unassigned = [gradient for gradient in used if gradient not in self._bucket_of]
        # A rank that has joined can neither learn a new plan nor take part in an allgather.
        sparse = {each: used[each] for each in unassigned if used[each] and are_all_active}
        dense = [each for each in unassigned if each not in sparse]
        added = self._add(dense, threshold, are_all_active)
        try:
            self._send_buckets_of(used)
            waits = [
                gradient.exchange_sparse(f"{self.name}: {gradient.name}", count)
                for gradient, count in sparse.items()
            ]
            for wait in (*step.sent.values(), *waits):
                wait()
            for gradient, count in used.items():
                if gradient not in sparse:
                    gradient.publish(count)
        finally:
            if not are_all_active:
                self._drop(added)
        if are_all_active and not self._bucket_count:
            if self._threshold not in (None, threshold):
                # The gradients keep their memory, and the next step makes buckets as the first did.
                self._drop(list(self._buckets))
            self._threshold = threshold
        return summary

    def _sparse_axes(self, gradient: Gradient) -> int | None:
        axes = gradient.sparse_axes()
        if self._bucket_of.get(gradient) not in self._step.sent:
            return axes
        # Report what was sent, whatever has happened to the parameter since.
        return None if gradient in self._step.absent else axes or 0

    def has_peers(self) -> bool:
        """Return whether there is anything to reduce in the present job."""
        negotiator = self._process_set._negotiator
        if negotiator is not self._negotiator:
            # All this belonged to a job that has been shut down.
            self._drop(list(self._buckets))
            self._negotiator, self._step = negotiator, _Step()
            self._number = self._usage = self._threshold = None
        # A compressor's momentum must act on a single rank too.
        has_momentum = self._compressor is not None and self._compressor.method.momentum > 0
        return negotiator is not None and (negotiator.size > 1 or has_momentum)

    def _add(
        self, gradients: Sequence[Gradient], threshold: int, is_permanent: bool
    ) -> list[Bucket]:
        """Make buckets for gradients that have none."""
        first = max(self._buckets.values(), default=0) + 1
        added = []
        for number, members in enumerate(plan(gradients, threshold, self._bucket_count), first):
            name = f"{self.name}, bucket {number}"
            bucket = Bucket(name, members)
            if is_permanent:
                flat = collectives.buffer(
                    name,
                    bucket.layout(),
                    bucket.dtype,
                    process_set=self._process_set,
                    device_ops=bucket.device_ops,
                ).wait()
            else:
                flat = bucket.device_ops.zeros(bucket.count, bucket.dtype)
            bucket.assign(flat)
            self._buckets[bucket] = number
            self._bucket_of.update(dict.fromkeys(members, bucket))
            added.append(bucket)
        return added

    def _drop(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            bucket.release()
            del self._buckets[bucket]
            for member in bucket.members:
                del self._bucket_of[member]

    def _send_buckets_of(self, gradients: Iterable[Gradient]) -> None:
        for bucket in dict.fromkeys(map(self._bucket_of.get, gradients)):
            if bucket is not None and bucket not in self._step.sent:
                self._send(bucket)

    def _send(self, bucket: Bucket, staged: Container[Gradient] = ()) -> Operation[list[Tensor]]:
        if bucket not in self._step.opened:
            self._open(bucket)
        for member in bucket.members:
            if member not in staged and not member.stage():
                self._step.absent.add(member)
        tensors, decode = self._encode(bucket) if self._encode else ([bucket.flat], None)
        allreduce: Callable[..., Operation[list[Tensor]]] = collectives.allreduce
        if self._compressor:
            # Each gradient by itself, so that its residuals do not depend on the buckets.
            tensors, names = bucket.slots(), [member.name for member in bucket.members]
            keys = [f"{self._label}/{name}" for name in names]
            allreduce = functools.partial(
                lossy.allreduce, compressor=self._compressor, names=names, keys=keys
            )
        operation = allreduce(
            tensors,
            outs=tensors,
            name=bucket.name,
            op=self.op,
            prescale=self._prescale,
            postscale=self._postscale,
            # The next forward pass starts with the parameters whose gradients came last.
            priority=self._buckets[bucket],
            process_set=self._process_set,
            device_ops=bucket.device_ops,
        )
        self._step.sent[bucket] = (lambda: decode(operation.wait())) if decode else operation.wait
        return operation
