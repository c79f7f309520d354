"""The functions that a chain's expressions name, on the CPU's traced vectors."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from gradkernels._core.dtypes import DType
from gradkernels._cpu.jit import Vector, fma, maximum, minimum, select, sqrt
from gradkernels._cpu.jit.conversions import narrow, widen
from gradkernels._ops import activations
from gradkernels._ops.elementwise.problem import Expression
from gradkernels._ops.traced_activations import OnVectors

_ROUNDER = 1.5 * 2**23 + 127
"""An addend that rounds to an integer n, and leaves the exponent n + 127 in the low bits."""

_LN2_HIGH = 0.693359375
"""The first bits of ln 2, whose product with an exponent is exact."""


def _small_expm1(x: Vector) -> Any:
    """exp(x) − 1 by its series, for |x| up to ln 2 / 2."""
    terms: list[Any] = [1 / math.factorial(n) for n in range(7, 0, -1)]
    return x * functools.reduce(lambda total, term: fma(x, total, term), terms)


def _exp(x: Vector) -> Vector:
    """2^n · exp(x − n · ln 2). The power comes in two halves, so that each is a normal number."""
    x = minimum(maximum(x, -104.0), 89.0)
    n = (x / math.log(2) + _ROUNDER) - _ROUNDER
    result: Vector = _small_expm1(fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x))) + 1.0
    half = (n * 0.5 + _ROUNDER) - _ROUNDER
    for power in half, n - half:
        result *= ((power + _ROUNDER).reinterpret("i32") << 23).reinterpret("float")
    return result


def _tanh(x: Vector) -> Any:
    twice = minimum(maximum(x + x, -20.0), 20.0)
    growth = select(abs(twice) < 0.35, _small_expm1(twice), _exp(twice) - 1.0)
    return growth / (growth + 2.0)


def rounded(x: Vector, dtype: DType) -> Vector:
    """The nearest value of a type, as a float32."""
    return widen(narrow(x, dtype), dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "fma": fma,
    "neg": operator.neg,
    "abs": abs,
    "sqrt": sqrt,
    "exp": _exp,
    "tanh": _tanh,
    "max": lambda a, b: select(b != b, b, maximum(a, b)),
    "min": lambda a, b: select(b != b, b, minimum(a, b)),
    "float16": functools.partial(rounded, dtype=DType.FLOAT16),
    "bfloat16": functools.partial(rounded, dtype=DType.BFLOAT16),
    "if between": lambda dy, x, low, high: select((x > low) & (x < high), dy, 0.0),
}
"""Each activation joins these: its name takes (z, slope), and with a prime, (dy, z, slope)."""

for _name, _function in activations.FUNCTIONS.items():
    _FUNCTIONS[_name] = functools.partial(_function.value, OnVectors())
    _FUNCTIONS[f"{_name}'"] = functools.partial(_function.gradient, OnVectors())


def evaluate(expression: Expression, values: Sequence[Vector]) -> Any:
    """Trace an expression of these values."""
    if isinstance(expression, int):
        return values[expression]
    name, *operands = expression
    return _FUNCTIONS[name](*(evaluate(it, values) for it in operands))
