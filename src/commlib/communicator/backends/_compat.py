"""The private names of PyTorch that its back ends need."""

from datetime import timedelta
from typing import Any

from commlib._util.compat import PrivateNames

_private = PrivateNames("torch", "2.7 to 2.14")
_C10D = "torch.distributed.distributed_c10d"


def registered_backend(name: str) -> Any:
    """Return what `Backend.register_backend` stored for a third-party back end, or None."""
    return _private.resolve(f"{_C10D}:Backend._plugins").get(name.upper())


def extended_options() -> Any:
    """Return empty options for a third-party back end that uses the extended API."""
    return _private.resolve(f"{_C10D}:_DistributedBackendOptions")()


def built_in_options(kind: Any, name: str, address: str, timeout: timedelta) -> Any:
    """Return the options for `kind`, the class of one of PyTorch's own back ends."""
    options = _private.get(kind, "_Options")() if name == "gloo" else kind.Options()
    _private.set(options, "_timeout", timeout)
    if name == "gloo":
        # By default Gloo would listen on whatever the host's name resolves to.
        _private.set(options, "_devices", [kind.create_device(hostname=address)])
    return options


def allgather_base(backend: Any, target: Any, source: Any, options: Any) -> Any:
    """Start an allgather into one flat tensor."""
    return _private.get(backend, "_allgather_base")(target, source, options)
