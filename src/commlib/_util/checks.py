"""Checks of arguments. Each returns a plain Python value, and its errors name the argument.

A value of the wrong type raises `TypeError`, and one out of range `ValueError`. A bool is not a
number here, though NumPy's integers and floats are.
"""

import math
import operator
from numbers import Real
from typing import Any, SupportsIndex


def integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """Return `value` as an int from `low` to `high`, both included."""
    # Not `Integral`, which an array or a tensor of one integer is not.
    try:
        result = None if _is_boolean(value) else operator.index(value)
    except TypeError:
        result = None
    if result is None:
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= result <= high:
        wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, not {value}")
    return result


def number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> float:
    """Return `value` as a float within the given bounds. `below=math.inf` asks for a finite one."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    result = float(value)
    bounds = [
        (at_least, operator.ge, f"at least {at_least}"),
        (above, operator.gt, "positive" if above == 0 else f"above {above}"),
        (at_most, operator.le, f"at most {at_most}"),
        (below, operator.lt, "finite" if below == math.inf else f"below {below}"),
    ]
    given = {words: holds(result, limit) for limit, holds, words in bounds if limit is not None}
    if math.isnan(result) or not all(given.values()):
        raise ValueError(f"{name} must be {' and '.join(given) or 'a number'}, not {value}")
    return result


def one_of(name: str, value: Any, *choices: str) -> str:
    """Return `value` if it is among `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return str(value)


def boolean(name: str, value: Any) -> bool:
    """Return `value` as a bool, if it is one of Python's or NumPy's."""
    if not _is_boolean(value):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _is_boolean(value: Any) -> bool:
    return type(value).__name__ in ("bool", "bool_")  # by name, so as not to import NumPy


def index(name: str, value: SupportsIndex) -> int:
    """Accept what the compiled methods do. That includes a bool, as in `split(rank < 2)`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if abs(number) >= 2**63:
        raise ValueError(f"{name} must fit in 64 bits, but is {number}")
    return number
