"""Winograd's algorithm on one brick. docs/winograd.md derives these loops.

forward           y = Aᵀ Σ (Bx ⊙ Gw)      over inputs; at each point, tiles × inputs × outputs
filter gradient   dw = Gᵀ Σ (Bx ⊙ A dy)   over tiles; at each point, inputs × tiles × outputs
"""

import functools
from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._cpu.ahead import Ahead
from gradkernels._cpu.jit import Pointer, loop, vector_lanes, when
from gradkernels._cpu.product import Product, multiply
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.kernels import Work
from gradkernels._ops.convolution.cpu.patches import Patch
from gradkernels._ops.convolution.cpu.tasks import Block
from gradkernels._ops.convolution.cpu.winograd import blanks
from gradkernels._ops.convolution.cpu.winograd.levels import Levels
from gradkernels._ops.convolution.cpu.winograd.transforms import Pass, from_points, to_points


@dataclass(frozen=True)
class TransformedFilter:
    """The filter at the points: [group][point][panel][input][panel's outputs]."""

    memory: Pointer
    group_stride: int
    point_stride: int
    panel_stride: int
    panel: int
    """The outputs in one panel."""

    def start(self, block: Block) -> Pointer:
        panel = block.first.outputs // self.panel
        return self.memory + (block.first.groups * self.group_stride + panel * self.panel_stride)


@dataclass(frozen=True)
class FilterTransform:
    """G along the depth, the height and the width, through two buffers."""

    weights: TransformedFilter
    passes: tuple[Pass, ...]
    first_taps: Shape
    """For each pass, where the tap lies that G takes first."""
    between: tuple[Pointer, Pointer]

    def place(self, staged: Pointer, tap_stride: int, block: Block) -> None:
        result = self.weights.start(block) + block.first.inputs * self.weights.panel
        arrays, run = (staged, *self.between, result), block.size.inputs * self.weights.panel
        for axis, along in enumerate(self.passes):
            source = arrays[axis] + self.first_taps[axis]
            to_points(along._replace(run=run), source, arrays[axis + 1])


@dataclass(frozen=True)
class WinogradForward:
    """The source descends through its levels while the result ascends through its own."""

    source: Levels
    result: Levels
    points: Shape
    product: Product
    weights: TransformedFilter
    ahead: Ahead
    occupancy: blanks.Occupancy
    objection: Pointer | None

    def compute(self, work: Work, following: Work, bias: Pointer | None) -> None:
        # After an objection the call starts anew, so the remaining tasks have nothing to do.
        with when(self.objection[0] == 0 if self.objection else True):
            self._compute(work, bias)

    def _compute(self, work: Work, bias: Pointer | None) -> None:
        source, result, weights, (origin, block) = self.source, self.result, self.weights, work
        depth, height, width = self.points
        with when(block.size.inputs % vector_lanes() > 0):
            source.slab.clear()  # What the spare lanes hold could be subnormal, and slow.
        source.load(origin, block.source, functools.partial(blanks.note, self.occupancy))
        blanks.add_windows(self.occupancy)
        for d in loop(depth):
            source.descend(0, d)
            for h in loop(height):
                source.descend(1, h)
                for w in loop(width):
                    point = (d * height + h) * width + w
                    right = weights.start(block) + point * weights.point_stride
                    matrices = source.at(2, w), right, result.at(2, w)
                    product = self.product.on(*matrices, block.size.outputs)
                    multiply(product, True, self.ahead.at(right + weights.point_stride))
                result.ascend(1, h)
            result.ascend(0, d)

        def finish(corner: Shape, slab: Patch) -> None:
            blanks.finish(self.occupancy, corner, slab, block.size.outputs, bias, self.objection)

        result.store(origin, block.result, finish)


@dataclass(frozen=True)
class WinogradFilterGradient:
    """The sums stay at the points, [point][phase][input][output], until they are collected."""

    x: Levels
    dy: Levels
    points: Shape
    product: Product
    point_stride: int
    ahead: Ahead
    back: tuple[Pass, ...]
    """Gᵀ along each axis in turn, in place."""
    taps: Pointer
    """Where the passes `back` leave each tap."""
    sums: View

    def begin(self) -> None:
        self.x.slab.clear()
        self.dy.slab.clear()

    def add(self, origin: Shape, following: Shape, block: Block, fresh: bool) -> None:
        x, dy, (depth, height, width) = self.x, self.dy, self.points
        x.load(origin, block.source)
        dy.load(origin, block.result)
        for d in loop(depth):
            x.descend(0, d)
            dy.descend(0, d)
            for h in loop(height):
                x.descend(1, h)
                dy.descend(1, h)
                for w in loop(width):
                    point = (d * height + h) * width + w
                    sums = self.product.result.memory + point * self.point_stride
                    product = self.product.on(x.at(2, w), dy.at(2, w), sums, block.size.outputs)
                    multiply(product, fresh, self.ahead.at(sums + self.point_stride))

    def collect(self) -> None:
        products = self.product.result.memory
        for along in self.back:
            from_points(along, products, products)
        sum_count, size, _, _ = self.sums.strides
        for tap in loop(sum_count // size):
            for offset in loop(0, size, vector_lanes()):
                self.sums.memory.store(tap * size + offset, products.load(self.taps[tap] + offset))
