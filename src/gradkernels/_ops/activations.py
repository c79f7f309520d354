"""Activations and their derivatives, written once for every back end.

Each is plain arithmetic, so it can be traced on the CPU and compiled by Triton. A back end brings
its own `fma` and `select`, and its own `gate`, since the fastest sigmoid differs by chip.
"""

from enum import IntEnum
from typing import Any, NamedTuple

from gradkernels._core.arguments import choice, real
from gradkernels._core.errors import invalid


class Function(IntEnum):
    """The activations, by the numbers that kernels are passed."""

    IDENTITY = 0
    RELU = 1
    LEAKY_RELU = 2
    SWISH = 3
    GELU = 4


class Nonlinearity(NamedTuple):
    """An activation, with the slope of a rectifier below zero, or the scale of a Swish."""

    function: Function
    slope: float

    @property
    def result_tells_derivative(self) -> bool:
        """Whether the derivative at activation(z) is that at z."""
        return self.function in (Function.RELU, Function.LEAKY_RELU) and self.slope >= 0


_NAMES = tuple(Function.__members__)
"""As a constant, since `torch.compile` in PyTorch 2.11 cannot look into an enumeration."""

_DEFAULT_SLOPES = {Function.RELU: 0.0, Function.LEAKY_RELU: 0.01}


def nonlinearity(name: Any, slope: Any) -> Nonlinearity:
    """Check an operator's `activation` and `slope`."""
    function = Function[choice("activation", name, _NAMES)]
    if slope is None:
        return Nonlinearity(function, _DEFAULT_SLOPES.get(function, 1.0))
    if function not in (Function.LEAKY_RELU, Function.SWISH):
        raise invalid("slope", slope, f"be None, since {name} has none")
    return Nonlinearity(function, real("slope", slope))


def relu(z: "Any", select: "Any") -> "Any":
    """max(z, 0), or NaN if z is."""
    return select(z < 0.0, 0.0, z)


def relu_gradient(dy: "Any", z: "Any", select: "Any") -> "Any":
    """dy where z is positive or NaN, else 0."""
    return select(z <= 0.0, 0.0, dy)


def leaky_relu(z: "Any", slope: "Any", select: "Any") -> "Any":
    """z where it is positive, else slope · z."""
    return select(z > 0.0, z, z * slope)


def leaky_relu_gradient(dy: "Any", z: "Any", slope: "Any", select: "Any") -> "Any":
    """dy where z is positive, else slope · dy."""
    return select(z > 0.0, dy, dy * slope)


def swish(z: "Any", gate: "Any") -> "Any":
    """z · gate, where gate = sigmoid(scale · z)."""
    return z * gate


def swish_gradient(dy: "Any", z: "Any", gate: "Any", scale: "Any", fma: "Any") -> "Any":
    """dy · (gate + z · scale · gate · (1 - gate)), in an order in which no product overflows."""
    return dy * fma(z, gate * fma(gate, -scale, scale), gate)


def gelu(z: "Any", gate: "Any") -> "Any":
    """z · gate, where gate = Φ(z), the normal distribution."""
    return z * gate


def gelu_gradient(dy: "Any", z: "Any", gate: "Any", density: "Any", fma: "Any") -> "Any":
    """dy · (gate + z · density), where density = Φ′(z)."""
    return dy * fma(z, density, gate)
