"""The direct algorithm on one brick. Each direction is a matrix product, [row][column]:

    forward           y[position][output] = Σ x[position + tap, input] · w[tap, input][output]
    filter gradient   dw[tap, input][output] = Σ x[position + tap, input] · dy[position][output]

The input gradient is a forward of dy. With a stride it is one for each *phase*: the results whose
positions leave the same remainder, and which therefore meet the same taps.
"""

from dataclasses import dataclass

from gradkernels._core.arguments import Shape
from gradkernels._cpu import pairs
from gradkernels._cpu.ahead import Wishlist
from gradkernels._cpu.indexing import blocks, covering_vectors, unravel
from gradkernels._cpu.jit import Pointer, loop, minimum, outlined, vector_lanes
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.lanes import totals
from gradkernels._cpu.move import move
from gradkernels._cpu.product import Lanes, Product, multiply
from gradkernels._cpu.view import CHANNEL, WIDTH, View
from gradkernels._ops.convolution.cpu.direct.canvas import Canvas, add_phase
from gradkernels._ops.convolution.cpu.direct.layout import source_channels
from gradkernels._ops.convolution.cpu.filters import Staging
from gradkernels._ops.convolution.cpu.kernels import Work
from gradkernels._ops.convolution.cpu.patches import Patch, add_bias, pack, unpack, wish_for_patch
from gradkernels._ops.convolution.cpu.tasks import Block


@dataclass(frozen=True)
class PackedFilter:
    """The filter as [group][panel][tap][input][panel's outputs], the taps in order of phase."""

    memory: Pointer
    group_stride: int
    panel_stride: int
    panel: int
    """The outputs in one panel."""
    taps: int
    slots: Pointer
    """The place of each tap."""

    def start(self, group: int, output: int) -> Pointer:
        return self.memory + (group * self.group_stride + output // self.panel * self.panel_stride)

    def place(self, staging: Staging, block: Block) -> None:
        panel = self.start(block.first.groups, block.first.outputs)
        for tap in loop(self.taps):
            rows = panel + (self.slots[tap] * block.whole.inputs + block.first.inputs) * self.panel
            for offset, count in covering_vectors(block.size.inputs * self.panel):
                rows.store(offset, staging.memory.load(tap * staging.tap_stride + offset, count), count)


@dataclass(frozen=True)
class DirectForward:
    """Packs the source once, then computes and unpacks each phase."""

    source: Patch
    result: Patch
    product: Product
    phase_edges: Pointer
    """Where each phase starts along the product's depth, and where the last ends."""
    weights: PackedFilter
    wishes: Wishlist
    canvas: Canvas | None
    """If the phases overlap, they are added up here and unpacked together."""

    def compute(self, work: Work, following: Work, bias: Pointer | None) -> None:
        source, result, weights, (_, origin, block) = self.source, self.result, self.weights, work
        pack(source, origin, *source_channels(block, self.product.lanes))
        self.wishes.clear()
        written = self.canvas.patch if self.canvas else result
        wish_for_patch(self.wishes, written, origin, *block.result)
        next_channels = source_channels(following.block, self.product.lanes)
        wish_for_patch(self.wishes, source, following.origin, *next_channels)
        groups, inputs, outputs = block.size

        def write(segment: int) -> None:
            if bias:
                add_bias(written.packed, written.storage, bias, block.result[1])
            unpack(written, origin, segment, *block.result)

        if self.canvas:
            written.clear()
            result.clear()  # What the spare lanes hold could be subnormal, and slow.
        for phase in loop(result.segments):
            first, end = self.phase_edges[phase], self.phase_edges[phase + 1]
            left = self.product.left._replace(
                steps=self.product.left.steps + first, depth=end - first
            )
            for group in loop(groups):
                product = self.product._replace(left=left).on(
                    source.packed + group * inputs * source.storage.strides[CHANNEL],
                    weights.start(block.first.groups + group, block.first.outputs)
                    + first * weights.panel,
                    result.packed + group * outputs * result.storage.strides[CHANNEL],
                    outputs,
                )
                ahead = self.wishes.ahead().share(phase * groups + group, result.segments * groups)
                multiply(product, True, ahead)
            if self.canvas:
                add_phase(self.canvas, phase, result.packed)
            else:
                write(phase)
        if self.canvas:
            write(0)


@dataclass(frozen=True)
class FillWithBias(Kernel):
    """Sets the result to its bias. A task is a row of it."""

    result: View
    sizes: Shape
    channels: int
    bias: Pointer

    def run(self, task: int) -> None:
        row = self.result.at(unravel(task, self.sizes[1:WIDTH]))
        move(View(self.bias, (0, 0, 0, 0, 1)), row, (1, 1, 1, self.sizes[WIDTH], self.channels))


@dataclass(frozen=True)
class DirectFilterGradient:
    """Packs x and dy, and adds their product to [group][tap and input][column] of vectors."""

    x: Patch
    dy: Patch
    product: Product
    group_strides: Shape
    """In the product's three matrices."""
    sums: Pointer
    sum_count: int
    wishes: Wishlist
    halves: Shape
    """If the product is in pairs: how far apart the brick's two halves are in `x` and in `dy`."""

    def begin(self) -> None:
        self.x.clear()
        self.dy.clear()

    def add(self, origin: Shape, following: Shape, block: Block, fresh: bool) -> None:
        self.wishes.clear()
        product, (groups, _, outputs) = self.product, block.size
        sides = (self.x, source_channels(block, product.lanes)), (self.dy, block.result)
        for side, (patch, channels) in enumerate(sides):
            pack(patch, origin, *channels)
            if product.in_pairs:
                pairs.pair_up(patch.packed, patch.storage.size, self.halves[side])
            wish_for_patch(self.wishes, patch, following, *channels)
        for group in loop(groups):
            x, dy, sums = (group * stride for stride in self.group_strides)
            matrices = self.x.packed + x, self.dy.packed + dy, product.result.memory + sums
            ahead = self.wishes.ahead().share(group, groups)
            multiply(product.on(*matrices, outputs), fresh, ahead)

    def collect(self) -> None:
        if self.product.lanes is Lanes.DEPTH:
            _add_lanes(self.product.result.memory, self.sums, self.sum_count)


@outlined
def _add_lanes(products: Pointer, sums: Pointer, size: int) -> None:
    lanes = vector_lanes()
    for first, count in blocks(size, lanes):
        vectors = [products.load((first + minimum(i, count - 1)) * lanes) for i in range(lanes)]
        sums.store(first, totals(vectors), count)
