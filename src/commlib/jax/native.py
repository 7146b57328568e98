"""The Python side of the handler that XLA calls, which is in bindings/xla_ffi.

The handler runs an operation by itself while it has a plan for it, and the negotiator's lease.
Otherwise it calls `_negotiate`. Either way it moves the data itself, between XLA's buffers.
"""

import ctypes
import hashlib
import itertools
import sys
import weakref
from typing import Any

import jax

from commlib import _xla_ffi
from commlib.communicator import Communicator
from commlib.communicator.dtypes import code_of
from commlib.communicator.privacy import uses_ucx
from commlib.errors import CommError
from commlib.jax import errors
from commlib.jax.gpu import GpuOps
from commlib.training import basics, signatures
from commlib.training.device_ops import HOST, DeviceOps
from commlib.training.negotiator import UNNAMED, Negotiator
from commlib.training.operation import Operation
from commlib.training.process_sets import ProcessSet
from commlib.training.reduction import CORE_OPS, ReduceOp, Reduction
from commlib.training.replicas import ReplicaCheck
from commlib.training.signatures import Signature

TARGET = "commlib_collective"

_OP_CODES = ("sum", "mean", "min", "max", "prod")  # by commlib_op

# A function may be queued or cached for as long as JAX likes, so these are never dropped.
_sites: dict[int, "_Site"] = {}


def register(
    signature: Signature, process_set: ProcessSet, device_ops: DeviceOps, check: ReplicaCheck | None
) -> int:
    """Return the number by which the handler knows an operation. An unnamed one has an empty key.

    It follows from the operation, since JAX may keep a compiled function for another process.
    """
    identity = signature, process_set, device_ops, check
    text = repr((signature, process_set.declared, check is not None))
    digest = hashlib.blake2b(text.encode(), digest_size=7).digest()
    for number in itertools.count(int.from_bytes(digest)):
        if _sites.setdefault(number, _Site(number, *identity)).identity == identity:
            break
    return number


class _Lease(_xla_ffi.Lease):
    def __init__(self, negotiator: Negotiator) -> None:
        super().__init__(negotiator.comm._handle)
        self.negotiator = weakref.ref(negotiator)
        self._described: tuple[object, Operation[None]] | None = None

    def operation(self) -> Operation[Any] | None:
        use, negotiator = self.use(), self.negotiator()
        if use is None or negotiator is None:
            self._described = None
            return None
        if self._described is None or self._described[0] != use:
            site, number, since = use
            operation = Operation(negotiator, _sites[site].numbered(number), _no_body, HOST, ())
            operation.submitted = since
            self._described = use, operation
        return self._described[1]


def _no_body(comm: Communicator) -> None:
    """It is the handler that runs the operation."""


class _Site:
    """An operation in compiled functions, which may outlive any negotiator."""

    def __init__(
        self,
        number: int,
        signature: Signature,
        process_set: ProcessSet,
        device_ops: DeviceOps,
        check: ReplicaCheck | None,
    ) -> None:
        self.identity = signature, process_set, device_ops, check
        self._number = number
        self._signature, self._process_set, self._device_ops, self._check = self.identity
        self._installed: tuple[_Lease, _xla_ffi.Plan] | None = None

    def numbered(self, number: int) -> Signature:
        return self._signature._replace(key=self._signature.key or f"{UNNAMED} #{number}")

    def run(self, invocation: _xla_ffi.Invocation) -> None:
        if invocation.number is None:
            operation = self._submit(invocation)
        else:
            operation = self._resume(invocation, invocation.number)
            invocation.release()
        plan = operation.wait()
        if self._check:
            invocation.set_is_due(plan, self._check.count_step())

    def _submit(self, invocation: _xla_ffi.Invocation) -> Operation[_xla_ffi.Plan]:
        negotiator = self._process_set.negotiator()
        key = self._signature.key or negotiator.next_key(UNNAMED)
        has_servers = negotiator.servers and self._signature.kind == "allreduce"
        if has_servers or negotiator.comm.backend != "auto":
            error = ValueError(
                "this function was compiled for a job with no servers and no external back end: "
                "call jax.clear_caches() after init()"
            )
            negotiator.reject(key, error)
            raise error
        signature = self._signature._replace(key=key)
        return negotiator.submit(signature, lambda _: self._transfer(negotiator, invocation))

    def _resume(self, invocation: _xla_ffi.Invocation, number: int) -> Operation[_xla_ffi.Plan]:
        negotiator = self._installed and self._installed[0].negotiator()
        if not negotiator:
            raise CommError("shutdown() was called before the operation finished")
        gathered, error = invocation.gathered, invocation.error

        def body(_: Communicator) -> _xla_ffi.Plan:
            if error:
                raise error
            return self._transfer(negotiator, invocation)

        return negotiator.resume(self.numbered(number), body, gathered or error or b"")

    def _transfer(self, negotiator: Negotiator, invocation: _xla_ffi.Invocation) -> _xla_ffi.Plan:
        lease = negotiator.lease
        if not isinstance(lease, _Lease):
            lease = negotiator.lease = _Lease(negotiator)
        if self._installed is None or self._installed[0] is not lease:
            plan = self._plan(negotiator, lease)
        else:
            plan = self._installed[1]
        invocation.transfer(plan)
        # Only after a success, when `count_step` is sure to see this negotiator before the handler.
        self._installed = lease, plan
        plan.install(self._number)
        return plan

    def _plan(self, negotiator: Negotiator, lease: _Lease) -> _xla_ffi.Plan:
        signature, device_ops = self._signature, self._device_ops
        arguments, specs = dict(signature.arguments), signature.specs
        argument, batches = 0, [[index] for index in range(len(specs))]
        if "root_rank" in arguments:
            argument = self._process_set.index(arguments["root_rank"], "root_rank")
        elif "op" in arguments:
            reduction = Reduction(ReduceOp[arguments["op"]], 1, 1, device_ops)
            argument = _OP_CODES.index(CORE_OPS[reduction.op])
            if signature.kind == "allreduce":
                threshold = negotiator.options.fusion_threshold
                batches = list(reduction.batches(negotiator.comm, specs, threshold))
        before_key, after_key = signatures.around_key(signature)
        return _xla_ffi.Plan(
            lease=lease,
            before_key=before_key,
            key=(signature.key or f"{UNNAMED} #").encode(),
            after_key=after_key,
            is_unnamed=not signature.key,
            has_fabric=uses_ucx(negotiator.comm),
            kind=_xla_ffi.Kind[signature.kind],
            argument=argument,
            batches=[(code_of(specs[batch[0]][1], "the array"), batch) for batch in batches],
            device=device_ops.gpu.local_hardware_id if isinstance(device_ops, GpuOps) else -1,
            steps_left=ctypes.addressof(self._check.steps_left) if self._check else 0,
        )


def _negotiate(site: int, invocation: _xla_ffi.Invocation) -> str | None:
    """Return None, or the message of a failure."""
    is_new, interrupt = invocation.number is None, None
    # A round that the handler has begun must be finished.
    failure = _xla_ffi.failure() if is_new and invocation.error is None else None
    if failure is None:
        try:
            if is_new and invocation.error is not None:  # raised by this function, outside `try`
                basics.break_after_interrupt()
                raise invocation.error
            if site not in _sites:
                raise ValueError("a collective must be traced in the process that runs it")
            _sites[site].run(invocation)
            return None
        except BaseException as error:
            failure, interrupt = errors.record(error), errors.interrupt_in(error)
    errors.raise_in(sys._getframe().f_back, failure, interrupt)
    return failure


for _platform, _handler in _xla_ffi.handlers(_negotiate).items():
    jax.ffi.register_ffi_target(TARGET, _handler, platform=_platform)
