"""Every use of PyTorch's private names by this package."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from commlib._util.compat import PrivateNames

Handler = Callable[..., Any]

_private = PrivateNames("torch", "2.5 to 2.14")


def wrap_env_rendezvous(wrap: Callable[[Handler], Handler]) -> None:
    """Replace what `init_process_group` runs for env://. The public function only adds schemes."""
    with suppress(ImportError):  # which must not keep the adapter from being imported
        handlers = _private.resolve("torch.distributed.rendezvous:_rendezvous_handlers")
        handlers["env"] = wrap(handlers["env"])


def backend_being_initialized() -> str:
    """Return the argument of `init_process_group`, or nothing if that is not a caller."""
    frame = inspect.currentframe()
    while frame is not None:
        is_pytorch = frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
        if is_pytorch and frame.f_code.co_name == "init_process_group":
            return str(frame.f_locals.get("backend"))
        frame = frame.f_back
    return ""
