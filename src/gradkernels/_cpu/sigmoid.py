"""The sigmoid, on vectors."""

import math
from typing import Any

from gradkernels._cpu.jit import Vector, fma, maximum, minimum

TO_POWER = -math.log2(math.e)
"""The factor in sigmoid(z) = 1 / (1 + 2^(TO_POWER · z)). Callers fold it into one of their own."""

_ROUNDER = 1.5 * 2**23 + 127
"""An addend that rounds to an integer n, and leaves the exponent n + 127 in the low bits."""

_A, _B = 25.0391066, 8.67783883
"""The minimax fit of 2^f = (f² + A + B·f) / (f² + A - B·f) on [-1/2, 1/2]: relative error 5e-7."""


def sigmoid_of_power(
    value: Vector, factor: Any = 1.0, unit: Any = 1.0, is_moderate: bool = False
) -> Vector:
    """1 / (1 + 2^(value · factor / unit)), where `unit` is a power of two.

    The exponent may have any value. One that `is_moderate`, within ±120 or NaN, needs no clamping.

    The exponential is 2^n · 2^f for an integer n. The sigmoid divides anyway, so a quotient for 2^f
    comes free, and its chain of dependent instructions is half as long as a polynomial's. Both
    quadratics are positive everywhere. AVX-512's `reduce` and `scalef` would save instructions, but
    on Zen 5 each takes a multiplier twice, and the multipliers are the limit.
    """
    power = value * factor
    if not is_moderate:
        # 2^128 comes out as infinity, and the floor keeps slow subnormals out of the arithmetic.
        power = minimum(maximum(power, -100 * unit), 128 * unit)
    rounded = power + _ROUNDER * unit
    f = power - (rounded - _ROUNDER * unit)
    even = fma(f, f, _A * unit * unit)
    above, below = fma(f, _B * unit, even), fma(f, -_B * unit, even)
    return below / fma((rounded.reinterpret("i32") << 23).reinterpret("float"), above, below)
