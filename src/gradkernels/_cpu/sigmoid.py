"""The sigmoid, on vectors."""

import math

from gradkernels._cpu.jit import Vector, fma, maximum, minimum

_ROUNDER = 1.5 * 2**23 + 127
"""Adding it rounds to an integer n and leaves n + 127, a float32 exponent, in the low bits."""

_A, _B = 2.88540812, 0.115236065
"""The minimax fit of 2^f = (A + f + B·f²) / (A - f + B·f²) on [-1/2, 1/2]: relative error 5e-7."""


def sigmoid(z: Vector, scale: float) -> Vector:
    """1 / (1 + e^(-scale · z)), with the exponential as 2^n · 2^f for an integer n.

    The sigmoid divides anyway, so a quotient for 2^f comes free, and its chain of dependent
    instructions is half as long as a polynomial's. Both quadratics are positive everywhere.
    """
    power = z * (scale * -math.log2(math.e))
    rounded = power + _ROUNDER
    f = power - (rounded - _ROUNDER)
    # 2^128 comes out as infinity, and the floor keeps slow subnormals out of the arithmetic.
    exponent = minimum(maximum(rounded, _ROUNDER - 100), _ROUNDER + 128).reinterpret("i32")
    above, below = (fma(fma(f, _B, sign), f, _A) for sign in (1.0, -1.0))
    return below / fma((exponent << 23).reinterpret("float"), above, below)
