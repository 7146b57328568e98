"""Errors in the caller's input that only a rank can find."""


class InputError(ValueError):
    """`fit` raises it directly and not as a RankError, since its traceback would not help."""
