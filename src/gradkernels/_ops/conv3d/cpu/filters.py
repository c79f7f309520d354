"""Moving blocks of the filter, in any format, to and from [group][tap][input][output]."""

from dataclasses import dataclass
from typing import Protocol

from gradkernels._core.arguments import Shape
from gradkernels._cpu.indexing import dot, even_step, fill_zeros
from gradkernels._cpu.jit import Pointer, select, when
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.move import View, move
from gradkernels._cpu.program import Memory, Step
from gradkernels._ops.conv3d.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.conv3d.cpu.tasks import Block, Blocks

_STAGED_ELEMENTS = 1 << 13
"""A block of the filter that fits the first-level cache."""


@dataclass(frozen=True)
class Filter:
    """The filter, or its gradient."""

    memory: Pointer
    strides: PerChannelAxis
    tap_stride: int
    taps: int

    @staticmethod
    def of(geometry: Geometry, memory: Pointer) -> "Filter":
        return Filter(memory, geometry.filter_strides, geometry.tap_stride, geometry.taps)

    def box(self, block: Block, packed: Pointer, strides: Shape) -> tuple[View, View, Shape]:
        """A block here and in `packed`, and its sizes, for `move`. `strides` are `packed`'s."""
        taps_inside = (self.tap_stride == 1) & (self.taps > 1)

        def axes(group: int, tap: int, input: int, output: int, unused: int = 0) -> Shape:
            outer, inner = select(taps_inside, input, tap), select(taps_inside, tap, input)
            return group, unused, outer, inner, output

        groups, inputs, outputs = self.strides
        start = self.memory + dot(block.first, self.strides)
        return (
            View(start, axes(groups, self.tap_stride, inputs, outputs)),
            View(packed, axes(*strides)),
            axes(block.size.groups, self.taps, block.size.inputs, block.size.outputs, unused=1),
        )


class Arrangement(Protocol):
    """The form in which a correlation wants its filter."""

    def place(self, staged: Pointer, tap_stride: int, block: Block) -> None:
        """Put a staged block, [tap][input][panel's outputs], where the correlation will read it."""


@dataclass(frozen=True)
class PackFilter(Kernel):
    """A task is some inputs of one panel of outputs."""

    filter: Filter
    blocks: Blocks
    staged: Pointer
    arrangement: Arrangement

    def run(self, task: int) -> None:
        block, (_, inputs, outputs) = self.blocks.block(task), self.blocks.step
        with when(block.size.outputs < outputs):
            fill_zeros(self.staged, self.filter.taps * inputs * outputs)
        move(*self.filter.box(block, self.staged, (0, inputs * outputs, outputs, 1)))
        self.arrangement.place(self.staged, inputs * outputs, block)


def staged_inputs(geometry: Geometry, panel: int) -> int:
    """The inputs that a task of `PackFilter` takes, for panels of `panel` outputs."""
    return even_step(geometry.channels.inputs, max(_STAGED_ELEMENTS // (geometry.taps * panel), 16))


def packing_step(
    geometry: Geometry, memory: Memory, panel: int, arrangement: Arrangement, cycles: float
) -> Step:
    """The step that packs the whole filter before a correlation."""
    inputs = staged_inputs(geometry, panel)
    blocks = Blocks(geometry.channels, PerChannelAxis(1, inputs, panel))
    staged = memory.scratch(geometry.taps * inputs * panel)
    kernel = PackFilter(Filter.of(geometry, memory.array("filter")), blocks, staged, arrangement)
    return Step(kernel, blocks.total, cycles)
