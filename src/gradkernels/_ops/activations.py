"""Activations and their derivatives, written once for every back end.

Each is plain arithmetic, so it can be traced on the CPU and compiled by Triton. A back end brings
its own `fma`, and its own `gate` = sigmoid(scale · z), since the fastest sigmoid differs by chip.
"""

from typing import Any


def swish(z: "Any", gate: "Any") -> "Any":
    """z · sigmoid(scale · z)."""
    return z * gate


def swish_gradient(dy: "Any", z: "Any", gate: "Any", scale: "Any", fma: "Any") -> "Any":
    """dy · gate · (1 + scale · z · (1 - gate))."""
    return dy * gate * fma(z, fma(gate, -scale, scale), 1.0)
