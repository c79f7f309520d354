"""A mistake as a set of changes to a case's formula, and the outputs that it then gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gradkernels._conformance.case import Case, operators, widened
from gradkernels._core.arrays import NumpyArray
from gradkernels._core.errors import InvalidArgumentError
from gradkernels._core.operator import Formula
from gradkernels._core.problem import Port
from gradkernels._core.reference import by_formula

Change = Callable[[NumpyArray], NumpyArray]


@dataclass(frozen=True)
class Mistake:
    """A known mistake. Its description is the same in every case, so that cases can be counted."""

    description: str
    arrays: Mapping[str, Change] = field(default_factory=dict)
    """What becomes of some inputs as they are read, or of some outputs as they are written."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    problem: Mapping[str, Any] = field(default_factory=dict)
    """Other values for the problem's fields. Unlike attributes, they leave all shapes alone."""
    formula: Formula | None = None


def input_ports(case: Case) -> list[Port]:
    """The inputs whose values are read, other than indices."""
    ports = [it for it in case._problem.inputs if it.read and not it.holds_indices]
    return [it for it in ports if it.name in case.inputs]


def operands(case: Case) -> list[Port]:
    """The activations, gradients and filters among the inputs."""
    return [it for it in input_ports(case) if it.channel_axis is not None or it.name == "filter"]


def outputs(case: Case, mistake: Mistake) -> dict[str, NumpyArray]:
    """The outputs of a case with the mistake made; none if it would change their shapes."""
    results, changes = case.expected, mistake.arrays
    if changes.keys() & case.inputs or mistake.attributes or mistake.problem or mistake.formula:
        inputs = {name: widened(it) for name, it in case.inputs.items()}
        inputs |= {name: changes[name](it) for name, it in inputs.items() if name in changes}
        operator = operators()[case.operator]
        try:
            call = operator.describe(**inputs | case.attributes | dict(mistake.attributes))
            call.problem = replace(call.problem, **mistake.problem)  # type: ignore[type-var]
            given = by_formula(call, mistake.formula or operator.reference)
        except InvalidArgumentError:
            return {}
        listed = given if isinstance(given, tuple) else [given]
        results = dict(zip(results, (it for it in listed if it is not None), strict=True))
    return {name: changes[name](it) if name in changes else it for name, it in results.items()}
