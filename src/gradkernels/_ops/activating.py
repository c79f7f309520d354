"""The CPU's side of `activations.py`: its gates, and the choice of a function in a kernel."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gradkernels._cpu.jit import Vector, cases, fma, maximum, minimum, select
from gradkernels._cpu.sigmoid import TO_POWER, sigmoid_of_power
from gradkernels._ops import activations
from gradkernels._ops.activations import Function, Nonlinearity

_LOGIT = (
    -4.403548e-11, 5.7432682e-09, -3.02688869e-07, 8.20164078e-06,
    -1.11376456e-04, -6.48051552e-05, 7.26672156e-02, 1.59576916,
)  # fmt: skip
"""Φ(z) = sigmoid(z · P(z²)), with P's highest power first. The fit is off by 6e-8 in Φ."""

_FITTED_SQUARE = 36.0
"""Of z. Beyond it Φ is within 1e-9 of 0 or 1, and P stays as it is there."""

_SATURATED = 120.0
"""A sigmoid below 2 to the minus this is zero: overflows and subnormals are very slow."""


def _sigmoid(t: Vector) -> Vector:
    power = t * TO_POWER
    sigmoid = sigmoid_of_power(minimum(maximum(power, -_SATURATED), _SATURATED))
    return select(power <= _SATURATED, sigmoid, 0.0)


def _normal_distribution(z: Vector) -> Vector:
    square = minimum(z * z, _FITTED_SQUARE)
    polynomial: Any = functools.reduce(lambda p, term: fma(square, p, term), list[Any](_LOGIT))
    return _sigmoid(z * polynomial)


def _normal_density(z: Vector) -> Vector:
    """exp(t) = sigmoid(t) / (1 - sigmoid(t)), which cancels nothing where t is negative."""
    sigmoid = _sigmoid(z * z * -0.5)
    return sigmoid / ((1.0 - sigmoid) * math.sqrt(2 * math.pi))


class Activator(NamedTuple):
    """A `Nonlinearity` as run-time data, so that one compilation serves them all."""

    function: int
    slope: float

    @staticmethod
    def of(activation: Nonlinearity) -> "Activator":
        return Activator(int(activation.function), activation.slope)

    def chosen(self) -> Iterator["Activator"]:
        """Trace the body for each function. Only what this yields can be applied."""
        for function in cases(self.function, list(map(int, Function))):
            yield self._replace(function=function)

    def apply(self, z: Vector) -> Any:
        match self.function:
            case Function.RELU:
                return activations.relu(z, select)
            case Function.LEAKY_RELU:
                return activations.leaky_relu(z, self.slope, select)
            case Function.SWISH:
                return activations.swish(z, _sigmoid(z * self.slope))
            case Function.GELU:
                return activations.gelu(z, _normal_distribution(z))
        return z

    def gradient(self, dy: Vector, z: Vector) -> Any:
        match self.function:
            case Function.RELU:
                return activations.relu_gradient(dy, z, select)
            case Function.LEAKY_RELU:
                return activations.leaky_relu_gradient(dy, z, self.slope, select)
            case Function.SWISH:
                return activations.swish_gradient(dy, z, _sigmoid(z * self.slope), self.slope, fma)
            case Function.GELU:
                gate, density = _normal_distribution(z), _normal_density(z)
                return activations.gelu_gradient(dy, z, gate, density, fma)
        return dy
