# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The activations' primitives in Triton. A kernel passes this module to their formulas."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def fma(a, b, c):
    return tl.fma(a, b, c)


@triton.jit
def sigmoid(z, scale):
    """1 / (1 + exp(-scale · z)). Squaring a reciprocal root spares a division's range checks."""
    root = tl.rsqrt(1.0 + tl.exp2(z * (scale * -_LOG2_E)))
    return root * root
