"""Every use of JAX's private names. Collectives on the CPU outside traces need none of them."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any

from commlib._util.compat import PrivateNames

_private = PrivateNames("jax", "0.6 to 0.12")

_REGISTRIES = (
    "ordered_effects",
    "lowerable_effects",
    "control_flow_allowed_effects",
    "custom_derivatives_allowed_effects",
    "remat_allowed_effects",
)
# Among the objects that an executable keeps alive, this shows that its token is inside.
_MARK = "commlib's token is inside"
_SHARED_QUEUE = int.from_bytes(b"commlib")  # XLA numbers the others by their threads
_thread_keys = itertools.count(1)


def new_ordered_effect() -> Any:
    base = _private.resolve("jax._src.effects:Effect")
    registries = [_private.resolve(f"jax._src.effects:{name}") for name in _REGISTRIES]
    _tokens()  # so that no call is queued which `pop_token` could not wait for
    kind = type("Communication", (base,), {"__str__": lambda _: "commlib", "__module__": __name__})
    for registry in registries:
        registry.add_type(kind)
    return kind()


def keep_token_inside(effect: Any, applies_to: Callable[[Any], bool]) -> None:
    """Have a function make its own token for `effect`, if its device `applies_to` that.

    JAX passes an ordered effect's token into and out of each function, which it can do only on its
    slow dispatch path. It has no option for this, so two steps of its lowering are wrapped. Both
    are unchanged for a function without `effect`.
    """
    mlir = _private.resolve("jax._src.interpreters.mlir")
    lower_module = _private.get(mlir, "lower_jaxpr_to_module")
    lower_body = _private.get(mlir, "jaxpr_subcomp")
    needs_token = ContextVar("needs_token", default=False)

    @functools.wraps(lower_module)
    def lower_jaxpr_to_module(*args: Any, **kwargs: Any) -> Any:
        effects = kwargs.get("ordered_effects", ())
        device = _only_device(kwargs["axis_context"]) if effect in effects else None
        if device is None or not applies_to(device):
            return lower_module(*args, **kwargs)
        effects.remove(effect)  # in place, since the caller dispatches by this list
        before = needs_token.set(True)
        try:
            result = lower_module(*args, **kwargs)
        finally:
            needs_token.reset(before)
        _private.get(result, "keepalive").append(_MARK)
        return result

    @functools.wraps(lower_body)
    def jaxpr_subcomp(ctx: Any, jaxpr: Any, names: Any, tokens: Any, *args: Any, **kw: Any) -> Any:
        if needs_token.get() and effect in jaxpr.effects:  # first true for the outermost body
            needs_token.set(False)
            tokens = mlir.TokenSet({**dict(tokens.items()), effect: mlir.create_token()})
        return lower_body(ctx, jaxpr, names, tokens, *args, **kw)

    mlir.lower_jaxpr_to_module, mlir.jaxpr_subcomp = lower_jaxpr_to_module, jaxpr_subcomp


def wrap_dispatch(effect: Any, around: Callable[[bool], AbstractContextManager[None]]) -> None:
    """Have `jit`'s slow path dispatch each function with `effect` in `around(passes_token)`."""
    kind = _private.resolve("jax._src.interpreters.pxla:ExecuteReplicated")
    dispatch = kind.__call__

    @functools.wraps(dispatch)
    def call(function: Any, *args: Any) -> Any:
        passes_token = effect in _private.get(function, "ordered_effects")
        kept = _private.get(function, "keepalive") or ()
        if not passes_token and not any(isinstance(x, str) and x == _MARK for x in kept):
            return dispatch(function, *args)
        with around(passes_token):
            return dispatch(function, *args)

    kind.__call__ = call


def keep_tokens_on_slow_path(effect: Any) -> None:
    """JAX would call a function that was compiled ahead of time without the token that it takes."""
    kind = _private.resolve("jax._src.interpreters.pxla:MeshExecutable")
    create = _private.get(kind, "create_cpp_call")

    @functools.wraps(create)
    def create_cpp_call(executable: Any, *args: Any, **kwargs: Any) -> Any:
        if effect in getattr(_private.get(executable, "unsafe_call"), "ordered_effects", ()):
            return None
        return create(executable, *args, **kwargs)

    kind.create_cpp_call = create_cpp_call


def can_share_queue() -> bool:
    return hasattr(_xla(), "set_execution_stream_id")


def has_own_queue() -> bool:
    """Return whether this thread could use the shared queue, and does not."""
    return can_share_queue() and _xla().get_execution_stream_id() != _SHARED_QUEUE


def move_to_shared_queue() -> None:
    """Have a thread that `has_own_queue` dispatch all of its later functions to the shared one."""
    _xla().set_execution_stream_id(_SHARED_QUEUE)
    _thread_key().set_local(_thread_key().value)


@contextmanager
def using_shared_queue() -> Iterator[None]:
    """Have a thread that `has_own_queue` dispatch the block's functions to the shared one."""
    xla = _xla()
    own = xla.get_execution_stream_id()
    try:
        xla.set_execution_stream_id(_SHARED_QUEUE)
        yield
    finally:
        xla.set_execution_stream_id(own)


def expire_fast_paths() -> None:
    """Have the threads that have their own queues take each function's slow path once more."""
    _thread_key().set_global(next(_thread_keys))


def extend_effects_barrier(wait: Callable[[], None]) -> None:
    """Have `jax.effects_barrier` also call `wait`."""
    kind = type(_tokens())
    block = _private.get(kind, "block_until_ready")

    @functools.wraps(block)
    def block_until_ready(tokens: Any) -> None:
        block(tokens)
        wait()

    kind.block_until_ready = block_until_ready


def lower_with_devices(primitive: Any) -> None:
    """Have a function with this primitive lowered anew for each device, which `device_of` gives."""
    _private.resolve("jax._src.dispatch:prim_requires_devices_during_lowering").add(primitive)


def device_of(ctx: Any) -> Any:
    """Return the device for which a rule lowers, or None if there is no single one."""
    return _only_device(ctx.module_context.axis_context)


def _only_device(axis_context: Any) -> Any:
    devices = getattr(axis_context, "device_assignment", None)
    return devices[0] if devices and len(devices) == 1 else None


def abstract_token() -> Any:
    return _private.resolve("jax._src.core:abstract_token")


def pop_token(effect: Any) -> Any:
    """Remove and return the token that JAX would pass to this thread's next function, or None."""
    return _private.get(_tokens(), "current_tokens").pop(effect, None)


def put_token(effect: Any, token: Any) -> None:
    """Have JAX pass `token` to this thread's next function."""
    _private.get(_tokens(), "current_tokens")[effect] = token


def is_tracing() -> bool:
    return not _private.resolve("jax._src.core:trace_state_clean")()


def callback_frame() -> FrameType | None:
    """Return the frame that XLA called, if this thread is in a callback such as `io_callback`."""
    frame: FrameType | None = sys._getframe()
    found = None
    while frame:
        if frame.f_code.co_name == "_wrapped_callback":
            found = frame
        frame = frame.f_back
    return found


def uncommitted(array: Any) -> Any:
    """Return the same memory as an array that is not committed to its device."""
    kind = _private.resolve("jax._src.array:ArrayImpl")
    return kind(array.aval, array.sharding, [array], committed=False)


@functools.cache
def _tokens() -> Any:
    return _private.resolve("jax._src.dispatch:runtime_tokens")


@functools.cache
def _xla() -> Any:
    return _private.resolve("jax._src.lib:xla_client._xla")


@functools.cache
def _thread_key() -> Any:
    """Return a setting that is in the key of `jit`'s fast path, and of no trace or compilation."""
    kind = _private.resolve("jax._src.config:config_ext.Config")
    try:
        return kind("commlib_thread_key", 0, include_in_jit_key=True)
    except TypeError:  # in older versions a setting has no name
        return kind(0, include_in_jit_key=True)


# Adding a setting changes every key, so a function that had been called would be slow once more.
with suppress(ImportError):
    _thread_key()
