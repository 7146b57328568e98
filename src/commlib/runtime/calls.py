"""A function's call and its outcome, as they travel between the driver and a worker."""

import pickle
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import cloudpickle

from commlib.rendezvous.exit_report import ExitReport
from commlib.runtime.child import python_command


class Returned(NamedTuple):
    value: Any


class Raised(NamedTuple):
    traceback: str
    exception: bytes
    """Pickled apart, so that the traceback survives an exception that does not load."""
    report: ExitReport

    @classmethod
    def of(cls, error: BaseException, worker: int = 0) -> "Raised":
        """The frame that caught `error` is left out of the traceback."""
        below = error.__traceback__.tb_next if error.__traceback__ else None
        text = "".join(traceback.format_exception(type(error), error, below))
        try:
            pickled = bytes(cloudpickle.dumps(error))
        except Exception:
            pickled = pickle.dumps(None)
        return cls(text, pickled, ExitReport.of(worker, error))


def worker_command() -> list[str]:
    """Return the command of a worker that calls a function."""
    return python_command("commlib.runtime.worker")


def check_callable(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {fn!r}")


def dump_call(
    fn: Callable[..., Any], args: Iterable[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> bytes:
    """Return the value for `Job.call`."""
    check_callable(fn)
    try:
        return bytes(cloudpickle.dumps((fn, tuple(args), dict(kwargs or {}))))
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"fn and its arguments cannot be sent to the ranks: {error}") from error
