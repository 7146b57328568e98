"""The functions of commlib/tls.h, through ctypes.

The library is loaded at the first call, so the package imports in a Python that cannot load it.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from ctypes import c_char_p, c_int, c_short, c_size_t, c_void_p

from ..errors import CommError

_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "commlib_openssl_version": (c_char_p, []),
    "commlib_tls_create": (c_int, [c_void_p, c_void_p]),
    "commlib_tls_destroy": (None, [c_void_p]),
    "commlib_tls_handshake": (c_int, [c_void_p]),
    "commlib_tls_is_encrypted": (c_int, [c_void_p]),
    "commlib_tls_send": (c_int, [c_void_p, c_void_p, c_size_t, c_void_p]),
    "commlib_tls_pad": (c_int, [c_void_p]),
    "commlib_tls_flush": (c_int, [c_void_p]),
    "commlib_tls_receive": (c_int, [c_void_p, c_void_p, c_size_t, c_void_p]),
    "commlib_tls_events": (c_short, [c_void_p]),
    "commlib_hmac": (c_int, [c_char_p, c_size_t, c_void_p, c_size_t, c_char_p]),
    "commlib_key_pair": (c_int, [c_char_p, c_char_p]),
    "commlib_key_agree": (c_int, [c_char_p, c_char_p, c_char_p]),
    "commlib_key_wrap": (c_int, [c_char_p, c_char_p, c_char_p]),
    "commlib_key_unwrap": (c_int, [c_char_p, c_char_p, c_char_p]),
    "commlib_last_error": (c_void_p, []),
}


class Piece(ctypes.Structure):
    """A `struct iovec`. It does not keep its memory alive."""

    _fields_ = (("address", c_void_p), ("size", c_size_t))


class _Error(ctypes.Structure):
    """The start of a `commlib_error`."""

    _fields_ = (
        ("status", c_int),
        ("rank_count", c_int),
        ("ranks", c_void_p),
        ("message", c_char_p),
    )


@functools.cache
def load() -> ctypes.CDLL:
    # The search for a symbol goes on in the libcommlib that the binding links, wherever that is.
    library = ctypes.CDLL(importlib.import_module(".._core", __package__).__file__, use_errno=True)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def check(status: int) -> None:
    """Raise the error of a call that has returned this `commlib_status`, if it failed."""
    if status:
        error = _Error.from_address(load().commlib_last_error())
        raise CommError(error.message.decode(errors="replace"))


def address_of(data: bytes) -> int:
    return c_void_p.from_buffer(c_char_p(data)).value or 0
