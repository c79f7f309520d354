"""The derivatives of a convolution's three operators, in terms of each other.

The three are one sum of products x · filter · dy, each with another factor left out. So the
gradient of a factor is the operator that leaves it out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from gradkernels._core.arrays import Array
from gradkernels._core.derivative import RESULT, Rule, Tape
from gradkernels._core.operator import OPERATORS
from gradkernels._ops.activations import Function, Nonlinearity, nonlinearity
from gradkernels._ops.convolution.activation import _activation_gradient
from gradkernels._ops.convolution.bias import _channel_sum

OF_BIAS = Rule(["bias"], [], lambda tape, dy: tape.apply(_channel_sum, dy=dy))

_TERMS = "x", "filter", "bias", "residual"


def _activation(attributes: dict[str, Any]) -> Nonlinearity:
    return nonlinearity(attributes["activation"], attributes["slope"])


def _is_linear(attributes: dict[str, Any]) -> bool:
    return _activation(attributes).function is Function.IDENTITY


def _result_tells(attributes: dict[str, Any]) -> bool:
    return _activation(attributes).result_tells_derivative


def _needs_sum(attributes: dict[str, Any]) -> bool:
    return not (_is_linear(attributes) or _result_tells(attributes))


class Trio(NamedTuple):
    """A forward, and the two operators whose names add `_backprop_input` or `_backprop_filter`."""

    name: str

    def _operator(self, suffix: str) -> Callable[..., Any]:
        """The rules are declared before the operators that they name."""
        return next(it for it in OPERATORS if it.__name__ == self.name + suffix)

    def y(self, tape: Tape, **factors: Array) -> Any:
        return tape.apply(self._operator(""), bias=None, **factors)

    def dx(self, tape: Tape, **factors: Array) -> Any:
        size = tape.shape("x")
        return tape.apply(self._operator("_backprop_input"), input_size=size, **factors)

    def dw(self, tape: Tape, **factors: Array) -> Any:
        size = tape.shape("filter")
        return tape.apply(self._operator("_backprop_filter"), filter_size=size, **factors)

    @property
    def of_forward(self) -> list[Rule]:
        return [
            Rule(["filter"], ["x"], lambda tape, dy: self.dw(tape, out_backprop=dy)),
            OF_BIAS,
            Rule(["x"], ["filter"], lambda tape, dy: self.dx(tape, out_backprop=dy)),
        ]

    @property
    def of_fused_forward(self) -> list[Rule]:
        """A rectifier keeps its result. Swish and GELU compute their argument again."""
        linear = [*self.of_forward, Rule(["residual"], [], lambda tape, dy: dy)]

        def through(tape: Tape, dy: Array, z: Array) -> list[Any]:
            dz = tape.apply(_activation_gradient, dy=dy, z=z)
            return [
                self.dx(tape, out_backprop=dz, bias=None) if tape.needs("x") else None,
                self.dw(tape, out_backprop=dz) if tape.needs("filter") else None,
                OF_BIAS.compute(tape, dz) if tape.needs("bias") else None,
                dz,
            ]

        def by_result(tape: Tape, dy: Array) -> list[Any]:
            return through(tape, dy, tape.result)

        def by_sum(tape: Tape, dy: Array) -> list[Any]:
            fused = Trio(f"_fused{self.name}")._operator("")
            return through(tape, dy, tape.apply(fused, activation="identity", slope=None))

        return [
            *(rule._replace(holds_for=_is_linear) for rule in linear),
            Rule(_TERMS, ["x", "filter", RESULT], by_result, _result_tells),
            Rule(_TERMS, _TERMS, by_sum, _needs_sum),
        ]

    @property
    def of_input_gradient(self) -> list[Rule]:
        return [
            Rule(["filter"], ["out_backprop"], lambda tape, ddx: self.dw(tape, x=ddx)),
            Rule(["out_backprop"], ["filter"], lambda tape, ddx: self.y(tape, x=ddx)),
        ]

    @property
    def of_filter_gradient(self) -> list[Rule]:
        return [
            Rule(["x"], ["out_backprop"], lambda tape, ddw: self.dx(tape, filter=ddw)),
            Rule(["out_backprop"], ["x"], lambda tape, ddw: self.y(tape, filter=ddw)),
        ]
