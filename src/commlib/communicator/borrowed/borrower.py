"""Takes a call whose tensors the core does not move, and sees it through."""

import functools
import inspect
import operator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from commlib import _core
from commlib.communicator import devices
from commlib.communicator.borrowed.lender import Terms, is_lent
from commlib.communicator.borrowed.loans import Loans
from commlib.communicator.borrowed.places import Device, Host
from commlib.communicator.borrowed.requests import Line, Queued, Staged
from commlib.communicator.borrowed.steps import Steps
from commlib.communicator.turns import taking_turn_on_failure

COLLECTIVES = [
    name.removeprefix("_agree_") for name in dir(_core.Communicator) if name.startswith("_agree_")
]
_HOST = Host()
_MESSAGES = ("send", "recv")
Arguments = dict[str, Any]


class Borrower:
    """One for each communicator. It holds no reference to that, which could then not be freed."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._loans = Loans(terms)
        self._line = Line()

    def call(self, comm: _core.Communicator, method: str, args: Any, kwargs: Any) -> Any:
        """Do what `getattr(comm, method)(*args, **kwargs)` stands for."""
        name, blocking = method.removeprefix("i"), not method.startswith("i")
        own = getattr(_core.Communicator, method)
        with _preparing(comm, method):
            given = _bind(name, args, kwargs)
            if comm.rank != given.get("root", comm.rank) and name in ("reduce", "gather"):
                given["out"] = None
            place = self._place_of(given)
            checked = given | {k: place.stand_in(given[k]) for k in _tensors(given) if place}
            is_borrowed = (
                place is not None and name not in _MESSAGES and self._is_lent(place, given)
            )
        if place is None:
            return own(comm, **given)
        if not is_borrowed:
            return own(comm, **given) if place is _HOST else _through_host(comm, method, given)

        def submit() -> Queued:
            agreement = getattr(comm, f"_agree_{name}")(**checked)
            work = functools.partial(self._finish, comm, name, given, place, agreement)
            return Queued(name, agreement, work)

        request = self._line.join(comm, submit, blocking)
        return request.wait() if blocking else request

    def close(self) -> None:
        self._loans.close()

    def _place_of(self, given: Arguments) -> Host | None:
        """Return None for tensors that stay with the core."""
        tensors = [given[key] for key in _tensors(given)]
        for x in tensors:
            if devices.is_foreign(x) or (self.terms.backend == "torch" and devices.is_torch_gpu(x)):
                return Device(x.device)
        on_gpu = any(map(devices.is_on_gpu, tensors))
        return None if on_gpu or self.terms.backend == "auto" else _HOST

    def _is_lent(self, place: Host, given: Arguments) -> bool:
        """Ranks that agree on the call give the same answer."""
        if "op" not in given:
            return True
        has_halves = place is not _HOST or self.terms.backend == "torch"
        return is_lent(_dtype_name(given["x"]), given["op"], has_halves)

    def _finish(
        self, comm: _core.Communicator, name: str, given: Arguments, place: Host, agreement: Any
    ) -> Any:
        blank, label, rows = agreement.wait()
        x, out = given["x"], given.get("out")
        if name == "broadcast" and blank is None:
            out = x
        if name == "scatter" and comm.rank != given["root"]:
            x = None
        splits = given.get("splits")
        result = None

        def steps(lender: Any) -> Any:
            nonlocal result
            with place.working():
                if blank is not None:
                    result = place.new_result(blank)
                elif out is not None and not (name == "broadcast" and comm.rank == given["root"]):
                    result = place.view(out)
                yield from Steps(
                    lender,
                    place,
                    comm.rank,
                    rows,
                    given.get("op", "sum"),
                    operator.index(given.get("root", 0)),
                    None if splits is None else [operator.index(each) for each in splits],
                    sums_in_float32=given.get("op") == "mean" and _dtype_name(x) == "float16",
                ).run(name, None if x is None else place.view(x), result, blank is not None)

        self._loans.carry_out(comm, place.kind, steps)
        if blank is None:
            return out
        value = place.hand_over(result, label)
        if name == "broadcast" and hasattr(x, "assign"):  # a TensorFlow variable
            x.assign(value)
            return x
        return value


def _preparing(comm: _core.Communicator, method: str) -> AbstractContextManager[None]:
    if method.removeprefix("i") in _MESSAGES:
        return nullcontext()
    return taking_turn_on_failure(comm, wait=not method.startswith("i"))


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
    out = given.get("out")
    device = given[_tensors(given)[0]].device
    with _preparing(comm, method):
        copies = {key: given[key].detach().cpu() for key in _tensors(given)}

    def finish(result: Any) -> Any:
        if result is None or out is None:
            return result if result is None else result.to(device)
        out.detach().copy_(result)
        return out

    outcome = getattr(_core.Communicator, method)(comm, **given | copies)
    return Staged(outcome, finish) if method.startswith("i") else finish(outcome)
