"""Every use of JAX's private names by `commlib.jax.distributed`, and what differs by version."""

import copy
import ctypes
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jaxlib

from commlib._util.compat import PrivateNames

SUPPORTED = "0.6.2 to 0.12"

_private = PrivateNames("jax", SUPPORTED)
_thread = threading.local()
# Among the objects that an executable keeps alive, this shows that it has several CPU devices.
_SPANS_RANKS = object()


def native_library() -> Path:
    """Return the library that holds XLA."""
    path = Path(jaxlib.__file__).with_name("libjax_common.so")
    if not path.exists():
        raise _private.moved("jaxlib/libjax_common.so")
    return path


def has_mpi_collectives() -> bool:
    return hasattr(_extension(), "make_mpi_collectives")


def has_backends() -> bool:
    return bool(_private.resolve("jax._src.xla_bridge:backends_are_initialized")())


def is_too_old() -> bool:
    """jaxlib 0.6.0 skips some loops of a program that it has deserialized, with no error."""
    return bool(_private.resolve("jax._src.lib:version") < (0, 6, 2))


def heartbeat_options(seconds: int) -> dict[str, int]:
    """Return the argument for that timeout, if `jax.distributed.initialize` has one."""
    name = "heartbeat_timeout_seconds"
    has_it = name in inspect.signature(jax.distributed.initialize).parameters
    return {name: seconds} if has_it else {}


def abandon_coordinator() -> None:
    """Keep JAX from shutting down, which waits for all ranks and aborts if one is missing."""
    state = _private.resolve("jax._src.distributed:global_state")
    for name in ("preemption_sync_manager", "client", "service"):
        # Its destructor would shut it down too.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_private.get(state, name)))
        _private.set(state, name, None)


def on_load(prepare: Callable[[Any, Any, Any], Any]) -> None:
    """Replace each CPU executable of several devices by `prepare(it, backend, callbacks)`.

    That covers those that are compiled, read from the compilation cache, or deserialized.
    """
    pxla = _private.resolve("jax._src.interpreters.pxla")

    def wrap(kind: Any, attribute: str) -> None:
        load = _private.get(kind, "load")

        @functools.wraps(load)
        def prepare_and_load(self: Any) -> Any:
            backend = _private.get(self, "backend")
            devices = getattr(self, "device_list", None) or getattr(self, "device_assignment", None)
            is_local = devices is not None and len(devices) == 1
            if backend.platform != "cpu" or is_local or getattr(_thread, "is_ours", False):
                return load(self)
            prepared, callbacks = copy.copy(self), _private.get(self, "host_callbacks")
            setattr(prepared, attribute, prepare(_private.get(self, attribute), backend, callbacks))
            prepared.keepalive = [*(_private.get(self, "keepalive") or ()), _SPANS_RANKS]
            loaded = load(prepared)
            # JAX serializes this one. XLA leaves the code out of one that it has deserialized.
            _private.set(loaded, "_unloaded_executable", self)
            return loaded

        kind.load = prepare_and_load

    wrap(_private.get(pxla, "UnloadedMeshExecutable"), "xla_executable")
    if hasattr(pxla, "UnloadedPmapExecutable"):  # Later, pmap is built on shard_map.
        wrap(pxla.UnloadedPmapExecutable, "compiled")


def before_dispatch(prepare: Callable[[], None]) -> None:
    """Call `prepare` whenever an executable that `on_load` has seen takes `jit`'s slow path."""
    kind = _private.resolve("jax._src.interpreters.pxla:ExecuteReplicated")
    dispatch = kind.__call__

    @functools.wraps(dispatch)
    def prepare_and_dispatch(self: Any, *args: Any) -> Any:
        if any(each is _SPANS_RANKS for each in _private.get(self, "keepalive") or ()):
            prepare()
        return dispatch(self, *args)

    kind.__call__ = prepare_and_dispatch


def on_deserialize(change: Callable[[bytes], bytes]) -> None:
    """Have XLA deserialize `change(it)` in place of each serialized CPU executable."""
    client = _private.get(_extension(), "Client")
    original = _private.get(client, "deserialize_executable")

    def deserialize_executable(self: Any, serialized: bytes, *args: Any, **kwargs: Any) -> Any:
        changed = change(serialized) if self.platform == "cpu" else serialized
        return original(self, changed, *args, **kwargs)

    client.deserialize_executable = deserialize_executable


@contextmanager
def unobserved() -> Iterator[None]:
    """Within the block, `on_load` leaves this thread's executables alone."""
    _thread.is_ours = True
    try:
        yield
    finally:
        _thread.is_ours = False


def deserialize(backend: Any, serialized: bytes, devices: Sequence[Any], callbacks: Any) -> Any:
    arguments: list[Any] = [None, list(callbacks)] if callbacks else [None]
    device_list = _private.get(_extension(), "DeviceList")(tuple(devices))
    try:
        return backend.deserialize_executable(serialized, device_list, *arguments)
    except TypeError as error:
        if not callbacks:
            raise
        raise RuntimeError(
            f"under JAX {jax.__version__}, commlib cannot run a program that has both a Python "
            "callback and either a collective in a loop or branch, or an all_gather of float16. "
            "Install JAX 0.8.3 or later"
        ) from error


def _extension() -> Any:
    return _private.resolve("jax._src.lib:xla_client._xla")
