"""NumPy's dtypes to the core's, and back.

To the core, a structured, datetime or string dtype is opaque: a size, and a name on which the ranks
must agree. From that name a rank makes a dtype that it has never seen.
"""

import ast
import functools
import sys
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike, NDArray

from commlib import _core

_NUMERIC = _core.dtypes()
_OPAQUE = (np.void, np.character, np.datetime64, np.timedelta64)
BFLOAT16 = _NUMERIC.index("bfloat16")


def code_of(dtype: DTypeLike, name: str) -> int:
    """Return the C API's number for the NumPy dtype of the argument `name`."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        return BFLOAT16
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise TypeError(
            f"{name} has the dtype {dtype}, which refers to Python objects: use the calls for "
            "objects, such as send_object"
        )
    if is_opaque(dtype):
        return _opaque_code(dtype)
    kind = dtype.name  # which NumPy works out anew each time
    check_numeric(kind, name)
    return _NUMERIC.index(kind)


def is_opaque(dtype: np.dtype[Any]) -> bool:
    return issubclass(dtype.type, _OPAQUE)


def may_hide_fields(array: NDArray[Any]) -> bool:
    """Return whether the gaps between a structured array's fields may hold another array's data."""
    dtype, base = array.dtype, array.base
    return isinstance(base, np.ndarray) and _has_gaps(dtype) and not _holds(base.dtype, dtype)


def _has_gaps(dtype: np.dtype[Any]) -> bool:
    return sum(dtype[name].itemsize for name in dtype.names or ()) < dtype.itemsize


def _holds(outer: np.dtype[Any], inner: np.dtype[Any]) -> bool:
    return outer == inner or any(_holds(outer[name].base, inner) for name in outer.names or ())


def check_numeric(dtype: str, name: str) -> None:
    if dtype not in _NUMERIC:
        raise TypeError(f"{name} has the dtype {dtype}; commlib supports {', '.join(_NUMERIC)}")


def from_name(name: str, size: int) -> np.dtype[Any]:
    """Return the dtype that the core knows by a name, which may have come from another rank."""
    if name == "bfloat16":
        return numpy_bfloat16()
    try:
        is_structured = name.startswith("[")
        dtype = npy.descr_to_dtype(ast.literal_eval(name)) if is_structured else np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    # Bytes from another process must never be taken for pointers.
    if dtype is None or dtype.hasobject or dtype.itemsize != size:
        raise TypeError(f"the tensor has the dtype {name}, which NumPy cannot hold")
    return dtype


def torch_dtype_name(dtype: object) -> str | None:
    """Return NumPy's name for a dtype of PyTorch's, and None for anything else."""
    if not ((torch := sys.modules.get("torch")) and isinstance(dtype, torch.dtype)):
        return None
    name = str(dtype).removeprefix("torch.")
    check_numeric(name, "the tensor")
    return name


def numpy_bfloat16() -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


@functools.cache
def _opaque_code(dtype: np.dtype[Any]) -> int:
    try:
        name = ascii(_without_metadata(dtype.descr)) if dtype.names else str(dtype)
        is_whole = dtype.itemsize > 0 and from_name(name, dtype.itemsize) == dtype
    except (TypeError, ValueError):
        is_whole = False
    if not is_whole:
        raise TypeError(
            f"commlib cannot describe the dtype {dtype} to other ranks: it needs a size, and "
            "fields of NumPy's own types in the order of their offsets"
        )
    return _core.opaque_dtype(name, dtype.itemsize)


def _without_metadata(descr: Any) -> Any:
    """A dtype's metadata, which h5py uses, plays no part in its equality."""
    if isinstance(descr, list):
        return [(name, _without_metadata(kind), *shape) for name, kind, *shape in descr]
    return descr[0] if isinstance(descr, tuple) else descr
