"""The derivatives of a convolution's three operators, in terms of each other.

The three are one sum of products x · filter · dy, each with another factor left out. So the
gradient of a factor is the operator that leaves it out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from gradkernels._core.arrays import Array
from gradkernels._core.derivative import Rule, Tape
from gradkernels._core.operator import OPERATORS
from gradkernels._ops.convolution.bias import _channel_sum

OF_BIAS = Rule(["bias"], [], lambda tape, dy: tape.apply(_channel_sum, dy=dy))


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
