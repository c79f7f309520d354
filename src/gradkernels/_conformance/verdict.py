"""The verdict on one case, in words."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from gradkernels._conformance import huge, locations
from gradkernels._conformance.case import Case
from gradkernels._conformance.diagnosis import likely_causes
from gradkernels._conformance.judging import Standard
from gradkernels._core.arrays import NumpyArray

RIGHT, WRONG = "right", "wrong"
UNANSWERED, UNREADABLE, SKIPPED = "unanswered", "unreadable", "skipped"


@dataclass(frozen=True)
class Fault:
    """What is wrong with one output. The fields are the keys of its JSON."""

    output: str
    wrong_elements: int
    elements: int
    relative_error: float
    worst: str
    where: str
    likely: list[str]

    def lines(self) -> list[str]:
        amount = f"{self.wrong_elements} of {self.elements} elements are past their bounds"
        amount = amount if self.wrong_elements else "the errors are too large overall"
        return [
            f"{self.output}: {amount}; the relative error is {self.relative_error:.2g}",
            f"  worst: {self.worst}",
            f"  where: {self.where}",
            *(f"  likely: {cause}" for cause in self.likely),
        ]


@dataclass(frozen=True)
class Verdict:
    """A case's name, one of the five words above, and what lies behind that word."""

    name: str
    verdict: str
    reason: str = ""
    """Why there is no judgement, or why it says little."""
    faults: list[Fault] = field(default_factory=list)

    def details(self) -> list[str]:
        """The lines to print under the verdict."""
        lines = self.reason, *(line for fault in self.faults for line in fault.lines())
        return [printable(line) for line in lines if line]


def printable(text: str) -> str:
    """`text`, which may hold a user's names, with its control characters escaped."""
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def _fault(
    case: Case, name: str, standard: Standard, actual: NumpyArray, likely: list[str]
) -> Fault:
    wrong, excess = standard.wrong(actual), standard.excess(actual)
    index = np.unravel_index(np.argmax(np.where(wrong | ~wrong.any(), excess, 0)), actual.shape)
    right = standard.expected[index]
    place = list(map(int, index))
    if case._huge and name in huge.batched(case):
        place[0] = case._huge.stored[place[0]]
    worst = f"{actual[index]:.8g} at {place}, where {right:.8g} is right"
    names = locations.axis_names(case._problem, case._ports[name])
    names = ["stored sample" if case._huge and it == "sample" else it for it in names]
    where = locations.where(wrong, names) if wrong.any() else "throughout"
    sizes = int(wrong.sum()), actual.size, standard.relative_error(actual)
    return Fault(name, *sizes, worst, where, likely)


def judge(
    case: Case,
    standards: Mapping[str, Standard],
    answer: Mapping[str, NumpyArray],
    suspects: Collection[str] = (),
) -> Verdict:
    """The verdict on an `answer`, which has each output in float64 and with the right shape."""
    if failed := {name: it for name, it in standards.items() if not it.admits(answer[name])}:
        causes = likely_causes(case, failed, answer, suspects)
        faults = [_fault(case, name, it, answer[name], causes[name]) for name, it in failed.items()]
        return Verdict(case.name, WRONG, faults=faults)
    blind = [name for name, it in standards.items() if it.admits(1.03 * it.expected)]
    doubt = f"but these inputs would not show an error of 3% in {', '.join(blind)}"
    return Verdict(case.name, RIGHT, doubt if blind else "")
