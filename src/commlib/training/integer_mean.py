"""The exact mean of integers, whose sum may not fit their dtype.

Each value is cut into limbs of 32 bits, the ranks sum those as int64, and the sums are divided.
The arrays here are int64, of NumPy or PyTorch. A uint64 is passed as the int64 with its bits.
"""

from typing import Any

Int64s = Any

_LOW = 0xFFFFFFFF


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def limbs(values: Int64s, dtype: str) -> list[Int64s]:
    """Return the limbs of values that came from `dtype`, to be stacked along a new last axis."""
    if not dtype.endswith("64"):
        return [values]
    high = values >> 32
    return [high & _LOW if dtype == "uint64" else high, values & _LOW]


def mean(sums: Int64s, dtype: str, ranks: int) -> Int64s:
    """Return the mean, rounded towards zero, from the sums of the stacked limbs."""
    # Long division. The last axis stays until the end, since NumPy's scalars warn when they wrap.
    quotient, remainder = sums[..., :1] // ranks, sums[..., :1] % ranks
    if sums.shape[-1] == 2:
        rest = (remainder << 32) + sums[..., 1:]
        quotient, remainder = (quotient << 32) + rest // ranks, rest % ranks
    if dtype.startswith("int"):
        quotient = quotient + ((quotient < 0) & (remainder != 0))
    return quotient[..., 0]
