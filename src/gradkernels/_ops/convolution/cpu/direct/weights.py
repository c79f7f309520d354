"""The filter as the right matrix of a direct forward's products."""

from dataclasses import dataclass, replace

from gradkernels._cpu.indexing import blocks, covering_vectors
from gradkernels._cpu.jit import Pointer, branch, loop, outlined
from gradkernels._ops.convolution.cpu.filters import Staging
from gradkernels._ops.convolution.cpu.tasks import Block


@dataclass(frozen=True)
class PackedFilter:
    """[group][panel][run][tap and input][panel's outputs]. Taps are outermost in a run, unless the
    layer is thin: there all of an input's taps read the same lines of the patch."""

    memory: Pointer
    group_stride: int
    panel_stride: int
    """Both strides are 0 if there is room for one panel, which each task packs for itself."""
    panel: int
    """The outputs in one panel."""
    rows: Pointer
    """For each tap, the row of its first input, and the rows from one input to the next."""
    is_in_order: int
    """1 if the rows are [tap][input] in the filter's own order of taps."""

    def start(self, group: int, output: int) -> Pointer:
        return self.memory + (group * self.group_stride + output // self.panel * self.panel_stride)

    def place(self, staging: Staging, block: Block) -> None:
        _place(self, staging, block)


@outlined
def _place(packed: PackedFilter, staging: Staging, block: Block) -> None:
    """Rows that are in order need no staging."""
    filter, panel = staging.filter, packed.panel
    start = packed.start(block.first.groups, block.first.outputs)
    for is_in_order in branch(packed.is_in_order > 0):
        if is_in_order:
            rows, stride = start + block.first.inputs * panel, block.whole.inputs * panel
            replace(staging, memory=rows, tap_stride=stride).fill(block)
            continue
        for first, count in blocks(block.size.inputs, staging.inputs):
            part = block.with_inputs(block.first.inputs + first, count)
            staging.fill(part)
            for tap in loop(filter.taps):
                row, step = packed.rows[2 * tap], packed.rows[2 * tap + 1]
                rows = start + (row + part.first.inputs * step) * panel
                staged = staging.memory + tap * staging.tap_stride
                for input in loop(count):
                    for offset, lanes in covering_vectors(panel):
                        value = staged.load(input * panel + offset, lanes)
                        rows.store(input * step * panel + offset, value, lanes)
