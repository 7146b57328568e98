"""The shared checks of arguments."""

import math

import numpy as np
import pytest

from commlib._util.checks import integer, number, one_of


def test_values_come_back_as_plain_python_values():
    values = integer("n", np.int8(3), 3, 3), number("x", np.float32(0.5), above=0), number("x", 1)
    assert repr(values) == "(3, 0.5, 1.0)"
    assert number("x", math.inf, at_least=0) == math.inf


@pytest.mark.parametrize(
    ("check", "error", "message"),
    [
        (lambda: integer("n", True), TypeError, "n must be an integer, not True"),
        (lambda: integer("n", 1.0), TypeError, "n must be an integer, not 1.0"),
        (lambda: integer("n", 0, 1), ValueError, "n must be at least 1, not 0"),
        (lambda: integer("n", 9, 1, 8), ValueError, "n must be from 1 to 8, not 9"),
        (lambda: number("x", "1"), TypeError, "x must be a number, not '1'"),
        (lambda: number("x", False), TypeError, "x must be a number, not False"),
        (lambda: number("x", math.nan), ValueError, "x must be a number, not nan"),
        (lambda: number("x", 0, above=0), ValueError, "x must be positive, not 0"),
        (lambda: number("x", 2, at_most=1), ValueError, "x must be at most 1, not 2"),
        (
            lambda: number("x", math.inf, at_least=0, below=math.inf),
            ValueError,
            "x must be at least 0 and finite, not inf",
        ),
        (lambda: one_of("mode", "c", "a", "b"), ValueError, "mode must be 'a' or 'b', not 'c'"),
    ],
)
def test_an_error_names_the_argument_and_the_value(check, error, message):
    with pytest.raises(error) as caught:
        check()
    assert str(caught.value) == message
