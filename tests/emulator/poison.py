"""Undefined values.

A register is an array whose last axis is the threads. An undefined one has a first axis too, with three
guesses at its content. NumPy broadcasts every instruction over them, so no instruction knows about poison, and
a result depends on something undefined if its guesses disagree.
"""

import numpy as np

from tests.emulator.errors import Fault

# As floats: zero, NaN and a large number. As integers: zero, -1 and a large number.
GUESSES = np.array([[0x00], [0xFF], [0x7B]], np.uint8)


def undefined(dtype):
    return GUESSES == 0xFF if dtype == np.bool_ else GUESSES.repeat(dtype.itemsize, 1).view(dtype)


def simplified(value):
    """Without the guesses, if they agree."""
    return value[0] if value.ndim == 2 and (value == value[0]).all() else value


def defined(value, what):
    if (value := simplified(value)).ndim == 2:
        raise Fault(f"{what} depends on an undefined value")
    return value
