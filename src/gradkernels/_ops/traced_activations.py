"""The activations' primitives on the CPU's traced vectors, and a run-time choice of activation."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from gradkernels._cpu.jit import Vector, cases, fma, maximum, minimum, select, splat
from gradkernels._cpu.sigmoid import TO_POWER, sigmoid_of_power
from gradkernels._ops.activations import FUNCTIONS, Activation, Function

_LOGIT = (
    -4.403548e-11, 5.7432682e-09, -3.02688869e-07, 8.20164078e-06,
    -1.11376456e-04, -6.48051552e-05, 7.26672156e-02, 1.59576916,
)  # fmt: skip
"""Φ(z) = sigmoid(z · P(z²)), with P's highest power first. The fit is off by 6e-8 in Φ."""

_FITTED_SQUARE = 36.0
"""The largest z² that P is fitted for. Beyond it Φ is within 1e-9 of 0 or 1, and P is constant."""

_SATURATED = 120.0
"""The largest power of two inside a sigmoid, past which it is 0 or 1: subnormals are very slow."""


def _saturating_sigmoid(power: Vector) -> Vector:
    """1 / (1 + 2^power), for any power."""
    moderate = minimum(maximum(power, -_SATURATED), _SATURATED)  # A NaN stays.
    sigmoid = sigmoid_of_power(moderate, is_moderate=True)
    return select(power > _SATURATED, splat(0.0, power.lanes), sigmoid)


class OnVectors:
    """The `Primitives` of CPU kernels."""

    def where(self, condition: Vector, if_true: Any, if_false: Any) -> Any:
        return select(condition, if_true, if_false)

    def fma(self, a: Any, b: Any, c: Any) -> Vector:
        return fma(a, b, c)

    def relu(self, z: Vector) -> Any:
        return select(z < 0.0, 0.0, z)

    def sigmoid(self, z: Vector, scale: Any) -> Vector:
        return _saturating_sigmoid(z * (scale * TO_POWER))

    def normal_distribution(self, z: Vector) -> Vector:
        square = minimum(z * z, _FITTED_SQUARE)
        terms: list[Any] = [TO_POWER * term for term in _LOGIT]
        return _saturating_sigmoid(z * functools.reduce(lambda p, it: fma(square, p, it), terms))

    def normal_density(self, z: Vector) -> Vector:
        """Φ′(z), by exp(t) = sigmoid(t) / (1 - sigmoid(t)), which cancels nothing for t < 0."""
        sigmoid = self.sigmoid(z * z, -0.5)
        return sigmoid / ((1.0 - sigmoid) * math.sqrt(2 * math.pi))


_CHOICES: list[Any] = [Function, *(it for it in FUNCTIONS.values() if not it.learns_slopes)]
"""The functions that an `Activator` chooses among, by their index here."""


class Activator(NamedTuple):
    """An `Activation` as run-time data, so that one compilation serves them all."""

    number: int
    slope: float

    @staticmethod
    def of(activation: Activation) -> "Activator":
        return Activator(_CHOICES.index(activation.function), activation.slope)

    def chosen(self) -> Iterator["Activator"]:
        """Trace a loop's body once for each function. Only the yielded activators can `apply`."""
        for number in cases(self.number, list(range(len(_CHOICES)))):
            yield self._replace(number=number)

    def apply(self, z: Vector) -> Any:
        return _CHOICES[self.number].value(OnVectors(), z, self.slope)
