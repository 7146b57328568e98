"""Every use of JAX's private names. Collectives outside traces need none of them."""

import functools
from typing import Any

from commlib._util.compat import PrivateNames

_private = PrivateNames("jax", "0.6 to 0.9")

_REGISTRIES = (
    "ordered_effects",
    "lowerable_effects",
    "control_flow_allowed_effects",
    "custom_derivatives_allowed_effects",
    "remat_allowed_effects",
)


@functools.cache
def effect() -> Any:
    """Return our ordered effect. A call blocks its thread, so XLA must not reorder or drop one."""
    base = _private.resolve("jax._src.effects:Effect")
    registries = [_private.resolve(f"jax._src.effects:{name}") for name in _REGISTRIES]
    _tokens()  # so that no call is queued which `pop_token` could not wait for
    kind = type("Communication", (base,), {"__str__": lambda _: "commlib", "__module__": __name__})
    for registry in registries:
        registry.add_type(kind)
    return kind()


def pop_token() -> Any:
    """Remove and return the token of this thread's last queued collective, or None."""
    if not effect.cache_info().currsize:
        return None
    return _private.get(_tokens(), "current_tokens").pop(effect(), None)


def is_tracing() -> bool:
    return not _private.resolve("jax._src.core:trace_state_clean")()


@functools.cache
def _tokens() -> Any:
    return _private.resolve("jax._src.dispatch:runtime_tokens")
