"""Sends each call to an external back end, or to the core if no back end supports it."""

import functools
import inspect
import operator
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from commlib import _core
from commlib.communicator import devices
from commlib.communicator.backends.cache import BackendCache
from commlib.communicator.backends.collectives import BackendCollectives
from commlib.communicator.backends.interface import BackendConfig, supports_reduction
from commlib.communicator.backends.placement import DevicePlacement, HostPlacement
from commlib.communicator.backends.requests import CallQueue, QueuedRequest, StagedRequest
from commlib.communicator.guards import rejecting_on_failure
from commlib.communicator.privacy import spans_hosts, uses_ucx

COLLECTIVES = [
    name.removeprefix("_agree_") for name in dir(_core.Communicator) if name.startswith("_agree_")
]
_HOST = HostPlacement()
_MESSAGES = ("send", "recv")
Arguments = dict[str, Any]


class Dispatcher:
    """One for each communicator. It holds no reference to the communicator, to avoid a cycle."""

    def __init__(self, config: BackendConfig) -> None:
        self.config = config
        self._cache = BackendCache(config)
        self._queue = CallQueue()

    def call(self, comm: _core.Communicator, method: str, args: Any, kwargs: Any) -> Any:
        """Make the call `getattr(comm, method)(*args, **kwargs)`."""
        name, blocking = method.removeprefix("i"), not method.startswith("i")
        own = getattr(_core.Communicator, method)
        with _preparing(comm, method):
            given = _bind(name, args, kwargs)
            if comm.rank != given.get("root", comm.rank) and name in ("reduce", "gather"):
                given["out"] = None
            placement = self._placement_of(given)
            checked = given | {
                k: placement.placeholder(given[k]) for k in _tensors(given) if placement
            }
            is_external = (
                placement is not None
                and name in COLLECTIVES
                and not (comm._is_private or self.protects_devices(comm))
                and self._is_supported(placement, given)
            )
        if placement is None:
            return own(comm, **given)
        if not is_external:
            return own(comm, **given) if placement is _HOST else _through_host(comm, method, given)

        def submit() -> QueuedRequest:
            agreement = getattr(comm, f"_agree_{name}")(**checked)
            work = functools.partial(self._finish, comm, name, given, placement, agreement)
            return QueuedRequest(name, agreement, work)

        request = self._queue.submit(comm, submit, blocking)
        return request.wait() if blocking else request

    def close(self) -> None:
        self._cache.close()

    def protects_devices(self, comm: _core.Communicator) -> bool:
        """Return whether the tensors of a device that has no plugin stay with the core.

        Between hosts with no RDMA, the device's own library would send them over TCP in clear.
        """
        is_default = self.config.backend == "auto" and self.config.encrypts
        return is_default and spans_hosts(comm) and not uses_ucx(comm)

    def _placement_of(self, given: Arguments) -> HostPlacement | None:
        """Return None for tensors that stay with the core."""
        tensors = [given[key] for key in _tensors(given)]
        for x in tensors:
            if devices.is_foreign(x) or (
                self.config.backend == "torch" and devices.is_torch_gpu(x)
            ):
                return DevicePlacement(x.device)
        on_gpu = any(map(devices.is_on_gpu, tensors))
        return None if on_gpu or self.config.backend == "auto" else _HOST

    def _is_supported(self, placement: HostPlacement, given: Arguments) -> bool:
        """Ranks that agree on the call give the same answer."""
        if "op" not in given:
            return True
        has_halves = placement is not _HOST or self.config.backend == "torch"
        return supports_reduction(_dtype_name(given["x"]), given["op"], has_halves)

    def _finish(
        self,
        comm: _core.Communicator,
        name: str,
        given: Arguments,
        placement: HostPlacement,
        agreement: Any,
    ) -> Any:
        blank, label, rows = agreement.wait()
        x, out = given["x"], given.get("out")
        if name == "broadcast" and blank is None:
            out = x
        if name == "scatter" and comm.rank != given["root"]:
            x = None
        splits = given.get("splits")
        result = None

        def steps(backend: Any) -> Any:
            nonlocal result
            with placement.ordered():
                if blank is not None:
                    result = placement.new_result(blank)
                elif out is not None and not (name == "broadcast" and comm.rank == given["root"]):
                    result = placement.view(out)
                yield from BackendCollectives(
                    backend,
                    placement,
                    comm.rank,
                    rows,
                    given.get("op", "sum"),
                    operator.index(given.get("root", 0)),
                    None if splits is None else [operator.index(each) for each in splits],
                    sums_in_float32=given.get("op") == "mean" and _dtype_name(x) == "float16",
                ).run(name, None if x is None else placement.view(x), result, blank is not None)

        self._cache.run(comm, placement.kind, steps)
        if blank is None:
            return out
        value = placement.to_caller(result, label)
        if name == "broadcast" and hasattr(x, "assign"):  # a TensorFlow variable
            x.assign(value)
            return x
        return value


def _preparing(comm: _core.Communicator, method: str) -> AbstractContextManager[None]:
    if method.removeprefix("i") in _MESSAGES:
        return nullcontext()
    return rejecting_on_failure(comm, wait=not method.startswith("i"))


@functools.cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(getattr(_core.Communicator, name))


def _bind(name: str, args: Any, kwargs: Any) -> Arguments:
    try:
        bound = _signature(name).bind(None, *args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}() got {error}") from None
    bound.apply_defaults()
    return {key: value for key, value in bound.arguments.items() if key != "self"}


def _tensors(given: Arguments) -> list[str]:
    return [key for key in ("x", "out") if given.get(key) is not None]


def _dtype_name(x: Any) -> str:
    dtype = getattr(x, "dtype", None) or {int: "int64", float: "float64"}.get(type(x))
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def _through_host(comm: _core.Communicator, method: str, given: Arguments) -> Any:
    """Make the core's own call on copies of a device's tensors."""
    out = given["x"] if method.endswith("broadcast") else given.get("out")
    device = given[_tensors(given)[0]].device
    with _preparing(comm, method):
        copies = {key: given[key].detach().cpu() for key in _tensors(given)}

    def finish(result: Any) -> Any:
        if result is None or out is None:
            return result if result is None else result.to(device)
        # Inference mode may write to any tensor, whichever mode its maker was in.
        with sys.modules["torch"].inference_mode():
            out.detach().copy_(result)
        return out

    outcome = getattr(_core.Communicator, method)(comm, **given | copies)
    return StagedRequest(outcome, finish) if method.startswith("i") else finish(outcome)
