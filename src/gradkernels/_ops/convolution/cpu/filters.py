"""Moving blocks of the filter, in any format, to and from [group][tap][input][output]."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from gradkernels._core.arguments import Shape
from gradkernels._cpu.ahead import PrefetchList, wish_for
from gradkernels._cpu.indexing import dot, even_step, fill_zeros, odd_lines
from gradkernels._cpu.jit import Pointer, loop, select, when
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.move import move
from gradkernels._cpu.pairs import read_as_pairs
from gradkernels._cpu.program import Memory, Step, table
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.geometry import Geometry, PerChannelAxis
from gradkernels._ops.convolution.cpu.tasks import Block, Blocks

_STAGED_ELEMENTS = 1 << 13
"""A block of the filter that fits the first-level cache."""

_MOST_STAGED_ELEMENTS = 1 << 20
"""The largest block of the filter that is still given whole cache lines of inputs."""


@dataclass(frozen=True)
class Filter:
    """The filter, or its gradient."""

    memory: Pointer
    strides: PerChannelAxis
    tap_stride: int
    first_taps: Pointer
    runs: int
    run: int
    """The live taps are `runs` runs of `run`."""

    @staticmethod
    def of(geometry: Geometry, memory: Pointer) -> "Filter":
        _, strides, tap_stride, live, pairs = geometry.filter
        memory = read_as_pairs(memory, pairs)
        return Filter(memory, strides, tap_stride, table(live[:, 0]), *live.shape)

    @property
    def taps(self) -> int:
        """How many taps meet more than padding."""
        return self.runs * self.run

    def boxes(
        self, block: Block, packed: Pointer, strides: Shape
    ) -> Iterator[tuple[View, View, Shape]]:
        """The arguments of `move` for a block: its parts here and in `packed`, and their sizes."""
        taps_inside = (self.tap_stride == 1) & (self.run > 1)

        def axes(group: int, tap: int, input: int, output: int, unused: int = 0) -> Shape:
            outer, inner = select(taps_inside, input, tap), select(taps_inside, tap, input)
            return group, unused, outer, inner, output

        groups, inputs, outputs = self.strides
        sizes = axes(block.size.groups, self.run, block.size.inputs, block.size.outputs, unused=1)
        for run in loop(self.runs):
            first = dot(block.first, self.strides) + self.first_taps[run] * self.tap_stride
            here = View(self.memory + first, axes(groups, self.tap_stride, inputs, outputs))
            yield here, View(packed + run * self.run * strides[1], axes(*strides)), sizes


@dataclass(frozen=True)
class Staging:
    """Scratch for some inputs of one panel of outputs: [tap][input][panel's outputs]."""

    filter: Filter
    memory: Pointer
    tap_stride: int
    inputs: int
    panel: int

    @staticmethod
    def of(geometry: Geometry, memory: Memory, inputs: int, panel: int) -> "Staging":
        filter, tap_stride = Filter.of(geometry, memory.array("filter")), odd_lines(inputs * panel)
        return Staging(
            filter, memory.scratch(geometry.taps * tap_stride), tap_stride, inputs, panel
        )

    def _boxes(self, block: Block) -> Iterator[tuple[View, View, Shape]]:
        return self.filter.boxes(block, self.memory, (0, self.tap_stride, self.panel, 1))

    def fill(self, block: Block) -> None:
        """Copy a block of the filter, with zeros for the outputs that a last panel lacks."""
        with when(block.size.outputs < self.panel):
            for tap in loop(self.filter.taps):
                fill_zeros(self.memory + tap * self.tap_stride, block.size.inputs * self.panel)
        for box in self._boxes(block):
            move(*box)

    def wish(self, wishes: PrefetchList, block: Block) -> None:
        """List the lines of the filter that `fill` will read."""
        for here, _, sizes in self._boxes(block):
            wish_for(wishes, here, sizes)


class Arrangement(Protocol):
    """The form in which a forward wants its filter."""

    def place(self, staging: Staging, block: Block) -> None:
        """Put a block of one panel where the forward will read it."""


@dataclass(frozen=True)
class PackFilter(Kernel):
    """Puts the filter into the form that a forward reads. A task is some inputs of one panel."""

    staging: Staging
    blocks: Blocks
    arrangement: Arrangement

    def run(self, task: int) -> None:
        self.arrangement.place(self.staging, self.blocks.block(task))


def staged_inputs(geometry: Geometry, panel: int) -> int:
    """The inputs that are staged together, for panels of `panel` outputs."""
    inputs, each = geometry.channels.inputs, geometry.taps * panel
    multiple = 16 if 16 * each <= _MOST_STAGED_ELEMENTS else 1
    return min(even_step(inputs, max(_STAGED_ELEMENTS // each, multiple), multiple), inputs)


def packing_step(
    geometry: Geometry, staging: Staging, arrangement: Arrangement, inputs: int, cycles: float
) -> Step:
    """The step that packs the whole filter before a forward, so many `inputs` in a task."""
    blocks = Blocks(geometry.channels, PerChannelAxis(1, inputs, staging.panel))
    return Step(PackFilter(staging, blocks, arrangement), blocks.total, cycles)
