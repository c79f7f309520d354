# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The activations' primitives in Triton. A kernel passes `primitives` to their formulas."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_ROOT_OF_A_HALF = tl.constexpr(0.7071067811865476)
_PEAK_DENSITY = tl.constexpr(0.3989422804014327)


@triton.jit
def where(condition, if_true, if_false):
    return tl.where(condition, if_true, if_false)


@triton.jit
def relu(z):
    return tl.where(z < 0.0, 0.0, z)


@triton.jit
def fma(a, b, c):
    return tl.fma(a, b, c)


@triton.jit
def sigmoid(z, scale):
    """1 / (1 + exp(-scale · z)). Squaring a reciprocal root spares a division's range checks."""
    root = tl.rsqrt(1.0 + tl.exp2(z * (scale * -_LOG2_E)))
    return root * root


@triton.jit
def normal_distribution(z):
    return tl.fma(tl.erf(z * _ROOT_OF_A_HALF), 0.5, 0.5)


@triton.jit
def normal_density(z):
    return tl.exp2(z * z * (-0.5 * _LOG2_E)) * _PEAK_DENSITY


@triton.jit
def primitives():
    """The holder of all primitives, as its attributes. It is a function since Triton 3.6 takes no
    module as an argument, and since what it names becomes part of a kernel's cache key."""
    return where, relu, fma, sigmoid, normal_distribution, normal_density


vars(primitives).update({it.fn.__name__: it for it in primitives.fn()})
