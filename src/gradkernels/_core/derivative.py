"""Derivatives in terms of other declared operators, for any framework that differentiates."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from gradkernels._core.arguments import Shape
from gradkernels._core.arrays import Array


class Tape(Protocol):
    """What a framework has kept of one call for its backward pass. Inputs go by their names."""

    attributes: dict[str, Any]
    """The arguments other than arrays."""
    further_results: Sequence[Array]
    """The call's results after the first; then the first, if a rule `reads_result`."""

    def shape(self, name: str) -> Shape:
        """An input's shape."""

    def needs(self, name: str) -> bool:
        """Whether an input's gradient is wanted."""

    def stored_like(self, name: str, array: Array) -> Array:
        """`array` with its axes in the same order in memory as an input's."""

    def repeated(self, name: str, array: Array) -> Array:
        """`array` broadcast to an input's shape."""

    def apply(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        """Call an operator. Where it has a parameter named as in this call, that is passed on."""


class Rule(NamedTuple):
    """How some inputs' gradients follow from the gradient of an operator's first result."""

    gives: Sequence[str]
    """The inputs whose gradients it gives."""
    reads: Sequence[str]
    """The inputs whose values must be kept, if one of those gradients is wanted."""
    compute: Callable[[Tape, Array], Any]
    """From the tape and the result's gradient, in the call's type, to those gradients."""
    holds_for: Callable[[dict[str, Any]], bool] = lambda attributes: True
    """Whether it applies to a call with these attributes."""
    reads_result: bool = False
    """Whether the first result must be kept, of an operator that has several."""


def wanted_rules(rules: Sequence[Rule], tape: Tape) -> list[Rule]:
    """The rules that hold for the call, and give a gradient that it needs."""
    wanted = [rule for rule in rules if any(map(tape.needs, rule.gives))]
    return [rule for rule in wanted if rule.holds_for(tape.attributes)]


def by_rules(rules: Sequence[Rule], tape: Tape, dy: Array) -> dict[str, Array]:
    """The gradients that the wanted rules give, by input. Some may not be needed."""
    found: dict[str, Array] = {}
    for rule in wanted_rules(rules, tape):
        computed = rule.compute(tape, dy)
        found.update(zip(rule.gives, computed if len(rule.gives) > 1 else [computed], strict=True))
    return found
