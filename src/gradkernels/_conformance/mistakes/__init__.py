"""The known mistakes in writing an operator, each of which can be made with its formula."""

from gradkernels._conformance.case import Case
from gradkernels._conformance.mistakes import arguments, formulas, indexing
from gradkernels._conformance.mistakes.making import Mistake, outputs

__all__ = ["Mistake", "known", "outputs"]


def known(case: Case) -> list[Mistake]:
    """The mistakes that could be made in a case. A large one has time only for the first."""
    return [
        *indexing.narrow_offsets(case),
        *arguments.misunderstood(case),
        *indexing.wrong_layouts(case),
        *formulas.miswritten(case),
        *indexing.forgotten_offsets(case),
        *arguments.mixed_up_axes(case),
        *indexing.short_loops(case),
        *arguments.short_operands(case),
    ]
