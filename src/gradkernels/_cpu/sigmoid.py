"""The sigmoid, on vectors."""

import math

from gradkernels._cpu.jit import Vector, fma, maximum, minimum, module, splat
from gradkernels._cpu.jit.values import constant, intrinsic
from gradkernels._cpu.lanes import join, split

TO_POWER = -math.log2(math.e)
"""sigmoid(z) = 1 / (1 + 2^(TO_POWER · z)). Callers fold this factor into one of their own."""

_ROUNDER = 1.5 * 2**23 + 127
"""Adding it rounds to an integer n and leaves n + 127, a float32 exponent, in the low bits."""

_A, _B = 25.0391066, 8.67783883
"""The minimax fit of 2^f = (f² + A + B·f) / (f² + A - B·f) on [-1/2, 1/2]: relative error 5e-7."""


def sigmoid_of_power(power: Vector) -> Vector:
    """1 / (1 + 2^power), with the exponential as 2^n · 2^f for an integer n.

    The sigmoid divides anyway, so a quotient for 2^f comes free, and its chain of dependent
    instructions is half as long as a polynomial's. Both quadratics are positive everywhere.
    """
    target = module.current().target
    if "avx512f" in target.features and target.lanes == 16:
        whole = intrinsic(f"roundeven.{power.type.suffix}", power.type, power)
        above, below = _quotient(power - whole)
        scaled = map(_times_power_of_two, split(above, 16), split(whole, 16))
        return below / (join(list(scaled)) + below)
    rounded = power + _ROUNDER
    above, below = _quotient(power - (rounded - _ROUNDER))
    # 2^128 comes out as infinity, and the floor keeps slow subnormals out of the arithmetic.
    exponent = minimum(maximum(rounded, _ROUNDER - 100), _ROUNDER + 128).reinterpret("i32")
    return below / fma((exponent << 23).reinterpret("float"), above, below)


def _quotient(f: Vector) -> tuple[Vector, Vector]:
    even = fma(f, f, _A)
    return fma(f, _B, even), fma(f, -_B, even)


def _times_power_of_two(value: Vector, exponent: Vector) -> Vector:
    """One AVX-512 instruction, which overflows and underflows as it should."""
    unmasked, current_rounding = (splat(0.0), constant(-1, "i16")), constant(4, "i32")
    name = "x86.avx512.mask.scalef.ps.512"
    return intrinsic(name, value.type, value, exponent, *unmasked, current_rounding)
