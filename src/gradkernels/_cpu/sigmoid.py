"""The sigmoid, on vectors."""

import math
from typing import Any

from gradkernels._cpu.jit import Vector, fma, maximum, minimum, module, splat
from gradkernels._cpu.jit.values import constant, intrinsic
from gradkernels._cpu.lanes import join, split

TO_POWER = -math.log2(math.e)
"""The factor in sigmoid(z) = 1 / (1 + 2^(TO_POWER · z)). Callers fold it into one of their own."""

_ROUNDER = 1.5 * 2**23 + 127
"""An addend that rounds to an integer n, and leaves the exponent n + 127 in the low bits."""

_A, _B = 25.0391066, 8.67783883
"""The minimax fit of 2^f = (f² + A + B·f) / (f² + A - B·f) on [-1/2, 1/2]: relative error 5e-7."""


def sigmoid_of_power(value: Vector, factor: Any = 1.0, unit: Any = 1.0) -> Vector:
    """1 / (1 + 2^(value · factor / unit)), where `unit` is a power of two.

    value · factor must not overflow, but the whole exponent may.

    The exponential is 2^n · 2^f for an integer n. The sigmoid divides anyway, so a quotient for 2^f
    comes free, and its chain of dependent instructions is half as long as a polynomial's. Both
    quadratics are positive everywhere.
    """
    target = module.current().target
    if "avx512dq" in target.features and target.lanes == 16:
        power = value * (factor / unit)
        whole = intrinsic(f"roundeven.{power.type.suffix}", power.type, power)
        above, below = _quotient(join(list(map(_fraction, split(power, 16)))), 1.0)
        scaled = map(_times_power_of_two, split(above, 16), split(whole, 16))
        return below / (join(list(scaled)) + below)
    power = value * factor
    rounded = power + _ROUNDER * unit
    above, below = _quotient(power - (rounded - _ROUNDER * unit), unit)
    # 2^128 comes out as infinity, and the floor keeps slow subnormals out of the arithmetic.
    clamped = minimum(maximum(rounded, (_ROUNDER - 100) * unit), (_ROUNDER + 128) * unit)
    return below / fma((clamped.reinterpret("i32") << 23).reinterpret("float"), above, below)


def _quotient(f: Vector, unit: Any) -> tuple[Vector, Vector]:
    even = fma(f, f, _A * unit * unit)
    return fma(f, _B * unit, even), fma(f, -_B * unit, even)


def _fraction(value: Vector) -> Vector:
    """value less the nearest integer, and 0 for an infinity."""
    return _avx512("reduce", value, constant(0, "i32"))


def _times_power_of_two(value: Vector, exponent: Vector) -> Vector:
    """value · 2^exponent, which overflows and underflows as it should."""
    return _avx512("scalef", value, exponent)


def _avx512(instruction: str, first: Vector, second: Vector) -> Vector:
    unmasked, current_rounding = (splat(0.0), constant(-1, "i16")), constant(4, "i32")
    name = f"x86.avx512.mask.{instruction}.ps.512"
    return intrinsic(name, first.type, first, second, *unmasked, current_rounding)
