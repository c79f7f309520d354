"""Adding the gradient of padding to that of the elements which it is a copy of.

Any implementation computes the gradient of the padded x. Its patches store the core in dx, and the
rest in the rim (`margins.py`). The rim is then *folded* into dx, so each element is rounded once.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from gradkernels._core.arguments import Shape
from gradkernels._core.dtypes import DType
from gradkernels._core.errors import named
from gradkernels._core.plan import FIRST_ARRAY, WORKSPACE, Buffer, Implementations, Plan, Setting
from gradkernels._core.workspace import check_fits, whole_lines
from gradkernels._cpu.clear import clearing_step
from gradkernels._cpu.indexing import ceil_div, dense_strides, even_step, grid, unravel, vectors
from gradkernels._cpu.jit import Pointer, Var, loop, minimum, splat
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Chain, Link, Memory, NativePlan, Program, Step, table
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.geometry import FeatureMap, Geometry
from gradkernels._ops.convolution.cpu.margins import RIM, Piece, Pieced, move_face, pieces, shells
from gradkernels._ops.convolution.problem import Axis, Convolution, InputGradient

_TASK_ELEMENTS = 1 << 12
"""Sums that stay in the first-level cache."""

_TABLE_BYTES = 64
"""The most that `_terms` holds at once for each coordinate."""


class _Terms(NamedTuple):
    """Along one axis, element `first + i` of dx has the terms from `edges[i]` to `edges[i + 1]`."""

    first: int
    length: int
    edges: Pointer
    offsets: Pointer
    """Of each term, in a shell."""

    def of(self, index: int) -> Iterator[int]:
        """A run-time loop over the offsets of one element's terms."""
        for term in loop(self.edges[index], self.edges[index + 1]):
            yield self.offsets[term]


def _terms(axis: Axis, held: Sequence[Piece], stride: int) -> Iterator[_Terms]:
    """For each run of the axis's own elements among the pieces that a shell holds."""
    coordinates = np.concatenate([np.arange(piece.span.start, piece.span.stop) for piece in held])
    originals = coordinates.copy()
    for span, start, direction in pieces(axis):
        within = (span.start <= coordinates) & (coordinates < span.stop)
        originals[within] = start + coordinates[within] * direction
    order = np.argsort(originals, kind="stable")
    offsets = table(order * stride)
    for span, *_ in held:
        first, end = max(span.start, 0), min(span.stop, axis.input)
        if first < end:
            edges = np.searchsorted(originals[order], np.arange(first, end + 1))
            yield _Terms(first, end - first, table(edges), offsets)


@dataclass(frozen=True)
class Fold(Kernel):
    """Writes one face of dx. A task is a brick of one sample's positions, with all channels.

    The terms of a sum are added in float32, in the order of their positions.
    """

    rim: Pointer
    shell: int
    """Where it starts in the rim."""
    sample_stride: int
    axes: tuple[_Terms, ...]
    brick: Shape
    channels: int
    sums: View
    dx: View

    def run(self, task: int) -> None:
        axes, sums = self.axes, self.sums
        along = list(zip(axes, self.brick, strict=True))
        sample, *index = unravel(task, [ceil_div(axis.length, side) for axis, side in along])
        origin = [i * side for i, side in zip(index, self.brick, strict=True)]
        sizes = [minimum(n, axis.length - p) for (axis, n), p in zip(along, origin, strict=True)]
        shell = self.rim + (self.shell + sample * self.sample_stride)
        for place in grid(*sizes):
            depth, height, width = (p + i for p, i in zip(origin, place, strict=True))
            for channel, count in vectors(self.channels):
                total = Var(splat(0.0))
                for plane in axes[0].of(depth):
                    for row in axes[1].of(height):
                        for column in axes[2].of(width):
                            total.value += shell.load(plane + row + column + channel, count)
                sums.memory.store(sums.offset((0, *place, channel)), total.value, count)
        corner = [axis.first + p for axis, p in zip(axes, origin, strict=True)]
        move_face(sums, self.dx.at((sample, *corner)), (1, *sizes, self.channels))


def _folding_steps(dx: FeatureMap, layouts: list[Pieced], memory: Memory) -> Iterator[Step]:
    """One for each face of dx that has a rim."""
    positions = max(_TASK_ELEMENTS // dx.channels, 1)
    scratch, view = memory.scratch(positions * dx.channels), View(memory.array(dx.name), dx.strides)
    layouts = [layout for layout in layouts if all(layout.axes)]  # The others are empty.
    coordinates = sum(len(piece.span) for it in layouts for held in it.axes for piece in held)
    check_fits(f"the tables for {named('pads')}", _TABLE_BYTES * coordinates)
    for offset, (sample_stride, *strides), held in layouts:
        for axes in itertools.product(*map(_terms, dx.padded_axes, held, strides)):
            brick: Shape = ()
            for axis in reversed(axes):
                brick = even_step(axis.length, positions // math.prod(brick)), *brick
            sums = View(scratch, dense_strides((1, *brick, dx.channels)))
            shell = memory.array(RIM), offset, sample_stride
            sizes = dx.sizes[0], *(axis.length for axis in axes)
            tasks = math.prod(map(ceil_div, sizes, (1, *brick)))
            kernel = Fold(*shell, axes, brick, dx.channels, sums, view)
            yield Step(kernel, tasks, math.prod(sizes) * (20 + dx.channels))


def _plan(
    planner: Callable[[Convolution, Setting], Plan], problem: Convolution, setting: Setting
) -> Plan:
    if not (isinstance(problem, InputGradient) and problem.copies_padding):
        return planner(problem, setting)
    dx = Geometry.of(problem, setting.buffers).result
    if not dx.is_folded:
        return planner(problem, setting)
    slot = len(problem.inputs) + len(problem.results)
    setting = replace(setting, buffers=setting.buffers | {RIM: Buffer(slot, DType.FLOAT32, True)})
    main, memory = cast("NativePlan", planner(problem, setting)), Memory(setting)
    layouts, size = shells(dx)
    plans = [main, Program("", memory, list(_folding_steps(dx, layouts, memory)))]
    if any(axis.stride > 1 for axis in problem.axes):  # Some phases may have no taps.
        plans.insert(0, Program("", Memory(setting), [clearing_step(memory.array(RIM), size)]))
    tiling = f"{main.tiling}, and a rim of {size} elements to fold"
    slots = [*((FIRST_ARRAY + it, 0) for it in range(slot)), WORKSPACE]  # The rim starts that.
    return Chain(tiling, [Link(plan, slots, whole_lines(4 * size)) for plan in plans], main)


def with_folding(implementations: Implementations) -> Implementations:
    """The same implementations, for input gradients with any padding."""
    return {name: functools.partial(_plan, planner) for name, planner in implementations.items()}
