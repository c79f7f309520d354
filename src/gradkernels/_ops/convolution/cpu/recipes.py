"""A recipe is the design that won for a class of problems. It gives the plan for each of them.

A class is the problems whose sizes round up to the same. Its largest stands for it, so the choice
depends on a problem alone, and never on which others were planned before.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gradkernels._core import dispatch
from gradkernels._core.arguments import Shape
from gradkernels._core.caching import KEPT_CALLS
from gradkernels._core.plan import Setting
from gradkernels._cpu.indexing import ceil_div, round_up
from gradkernels._cpu.program import Program
from gradkernels._cpu.templates import Notes
from gradkernels._ops.convolution.cpu.designs import Design
from gradkernels._ops.convolution.cpu.direct import plans as direct
from gradkernels._ops.convolution.cpu.direct.designs import (
    DirectFilterGradientDesign,
    DirectForwardDesign,
)
from gradkernels._ops.convolution.cpu.direct.layout import Along
from gradkernels._ops.convolution.cpu.geometry import Geometry, Taps, live_taps
from gradkernels._ops.convolution.cpu.tasks import Bricks, Cut
from gradkernels._ops.convolution.cpu.winograd import plans as winograd
from gradkernels._ops.convolution.cpu.winograd.designs import (
    StoredFilterGradientDesign,
    StoredForwardDesign,
    WinogradFilterGradientDesign,
    WinogradForwardDesign,
)
from gradkernels._ops.convolution.problem import Axis, Convolution, FilterGradient, InputGradient

_LARGEST_EXACT = 20
"""Sizes up to this are not rounded, since one more position may call for another tile."""

_PLANNERS: dict[type, Callable[[Any, Cut, Setting], Program]] = {
    DirectForwardDesign: direct.forward,
    DirectFilterGradientDesign: direct.filter_gradient,
    WinogradForwardDesign: winograd.forward,
    WinogradFilterGradientDesign: winograd.filter_gradient,
    StoredForwardDesign: winograd.stored_forward,
    StoredFilterGradientDesign: winograd.stored_filter_gradient,
}

_templates: dict[Hashable, list[tuple[Notes, Program]] | None] = {}
"""By all that a plan depends on but its sizes. None if its planner needs those as integers."""

dispatch.on_forgetting.append(_templates.clear)


def _rounded(size: int, bits: int) -> int:
    """`size` rounded up to so many leading bits."""
    return size if size <= _LARGEST_EXACT else round_up(size, 1 << (size.bit_length() - bits))


def _resized(problem: Convolution, batch: int, sizes: Sequence[Any]) -> Convolution:
    """The problem with another batch, and other inputs and outputs along its three axes."""
    axes = [Axis(sizes[2 * i], sizes[2 * i + 1], *axis[2:]) for i, axis in enumerate(problem.axes)]
    return replace(problem, batch=batch, axes=tuple(axes))


@functools.lru_cache(maxsize=2)  # The implementations ask in turn.
def largest_alike(problem: Convolution) -> Convolution:
    """The problem that stands for its class. Short axes, and those with idle taps, stay.

    Networks for one size of input mostly have 4, 5, 6 or 7 times a power of two along each axis.
    Such a problem stands for itself. Others are likely to vary, and are rounded further.
    """
    bits = 3 if all(_rounded(axis.output, 3) == axis.output for axis in problem.axes) else 2
    sizes: list[int] = []
    for axis in problem.axes:
        more = _rounded(axis.output, bits) - axis.output
        is_long = more and axis.output > _LARGEST_EXACT * axis.dilation
        more = more if is_long and len(live_taps(axis)) == axis.taps else 0
        sizes += axis.input + more * axis.stride, axis.output + more
    return _resized(problem, _rounded(problem.batch, 3), sizes)


class Recipe(NamedTuple):
    """A design without its geometry, and its cut of the largest problem of a class."""

    kind: Any
    choices: tuple[Any, ...]
    label: str
    units: Shape
    cut: Cut

    @staticmethod
    def of(design: Design, threads: int) -> "Recipe":
        given = design.choices(), design.label, design.units, design.cut_for(threads)
        return Recipe(type(design), *given)

    def _design(self, problem: Convolution, setting: Setting) -> Any:
        geometry = Geometry.of(problem, setting.buffers)
        is_depthwise = self.choices[0] is Along.GROUPS
        return self.kind(geometry.groups_as_outputs() if is_depthwise else geometry, *self.choices)

    def _fitted(self, problem: Convolution) -> Cut:
        """The cut for a smaller problem: as many bricks, if it can have them, and smaller ones.

        Long sides are rounded, so that few templates serve a class.
        """
        taps = Taps.backward if isinstance(problem, InputGradient) else Taps.forward
        positions = problem.batch, *[taps(axis).positions for axis in problem.axes]
        even = map(ceil_div, map(ceil_div, positions, self.units), self.cut.bricks.counts)
        brick = tuple(map(min, [_rounded(side, 4) for side in even], self.cut.brick))
        shape = tuple([side * unit for side, unit in zip(brick, self.units, strict=True)])
        bricks = Bricks(shape, tuple(map(ceil_div, positions, shape)))
        splits = min(self.cut.splits, bricks.total)
        return Cut(brick, bricks, self.cut.blocks, self.cut.cycles, splits)

    def plan(self, problem: Convolution, setting: Setting) -> Program:
        """The plan for a problem of the class."""
        cut = self._fitted(problem)
        if program := self._from_template(problem, cut, setting):
            return program
        design = self._design(problem, setting)
        if design.label != self.label:  # It goes another way, whose bricks may need more scratch.
            cut = design.cut_for(setting.threads)
        program = _PLANNERS[self.kind](design, cut, setting)
        program.tiling = _described(problem, design.label, cut)
        return program

    def _from_template(self, problem: Convolution, cut: Cut, setting: Setting) -> Program | None:
        sizes = [size for axis in problem.axes for size in axis[:2]]
        numbers = cut.cycles, *cut.bricks.counts, problem.batch, *sizes
        settings = *setting.buffers.items(), setting.threads, setting.forced, setting.caution
        key = self[:3], cut.brick, cut.blocks, cut.splits, _resized(problem, 0, [0] * 6), settings
        if len(_templates) >= KEPT_CALLS:
            _templates.clear()
        if (known := _templates.setdefault(key, [])) is None:
            return None
        tiling = _described(problem, self.label, cut)
        for notes, template in known:
            if values := notes.values_for(numbers):
                return template.filled(values, tiling)
        notes = Notes(numbers)
        try:
            cycles, *rest = notes.sizes
            design = self._design(_resized(problem, rest[4], rest[5:]), setting)
            if design.label != self.label:
                return None
            bricks = cut.bricks._replace(counts=tuple(rest[:4]))
            template = _PLANNERS[self.kind](
                design, cut._replace(bricks=bricks, cycles=cycles), setting
            )
            program = template.filled(notes.values_for(numbers) or (), tiling)
        except TypeError:
            _templates[key] = known or None
            return None
        _templates[key] = [*known, (notes, template)]
        return program


def _described(problem: Convolution, label: str, cut: Cut) -> str:
    sides, (groups, inputs, outputs) = "×".join(map(str, cut.bricks.shape)), cut.blocks.step
    splits = f", summed in {cut.splits} splits" if isinstance(problem, FilterGradient) else ""
    return (
        f"{label}{cut.bricks.total} bricks of {sides} positions, {cut.blocks.total} blocks of "
        f"{groups} groups × {inputs} inputs × {outputs} outputs{splits}"
    )
