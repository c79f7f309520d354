"""The filter as the right matrix of a direct forward's products."""

from dataclasses import dataclass, replace

from gradkernels._cpu.indexing import blocks, covering_vectors, dot
from gradkernels._cpu.jit import Pointer, branch, loop, outlined
from gradkernels._ops.convolution.cpu.filters import Staging
from gradkernels._ops.convolution.cpu.tasks import Block


@dataclass(frozen=True)
class PackedFilter:
    """The filter, as [group][panel][chunk of inputs][run][tap and input][panel's outputs].

    Taps are outermost in a run, but not in a thin layer, where an input's taps share cache lines.
    """

    memory: Pointer
    group_stride: int
    panel_stride: int
    input_stride: int
    """The three strides are 0 if each task packs one chunk of a panel for itself."""
    panel: int
    chunk: int
    """The outputs in one panel, and the inputs in one chunk."""
    rows: Pointer
    """The row of each tap's first input, and the rows from one input to the next."""
    is_in_order: int
    """1 if the rows are [tap][input] in the filter's own order of taps."""

    def start(self, block: Block) -> Pointer:
        """The address of the chunk that has a block's first input."""
        group, input, output = block.first
        index = group, output // self.panel, input - input % self.chunk
        return self.memory + dot(index, (self.group_stride, self.panel_stride, self.input_stride))

    def place(self, staging: Staging, block: Block) -> None:
        _place(self, staging, block)


@outlined
def _place(packed: PackedFilter, staging: Staging, block: Block) -> None:
    """Pack a block that lies within a chunk. Rows that are in order need no staging."""
    filter, panel = staging.filter, packed.panel
    start = packed.start(block)
    for is_in_order in branch(packed.is_in_order > 0):
        if is_in_order:
            rows, stride = start + block.first.inputs % packed.chunk * panel, packed.chunk * panel
            replace(staging, memory=rows, tap_stride=stride).fill(block)
            continue
        for first, count in blocks(block.size.inputs, staging.inputs):
            part = block.with_inputs(block.first.inputs + first, count)
            staging.fill(part)
            for tap in loop(filter.taps):
                row, step = packed.rows[2 * tap], packed.rows[2 * tap + 1]
                rows = start + (row + part.first.inputs % packed.chunk * step) * panel
                staged = staging.memory + tap * staging.tap_stride
                for input in loop(count):
                    for offset, lanes in covering_vectors(panel):
                        value = staged.load(input * panel + offset, lanes)
                        rows.store(input * step * panel + offset, value, lanes)
