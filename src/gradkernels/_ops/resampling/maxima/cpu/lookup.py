"""The gradient's transpose, which second derivatives need."""

from dataclasses import dataclass

from gradkernels._cpu.jit import Pointer, in_range, loop, select, when
from gradkernels._cpu.kernel import Kernel
from gradkernels._ops.resampling.maxima.cpu.geometry import Geometry, RowTasks
from gradkernels._ops.resampling.maxima.problem import NO_CELL


@dataclass(frozen=True)
class LookUp(Kernel):
    """y[j] = x[indices[j]], or 0 for `NO_CELL`, one by one. Any other index sets `objection`."""

    x: Pointer
    indices: Pointer
    y: Pointer
    objection: Pointer
    geometry: Geometry
    cut: RowTasks

    def run(self, task: int) -> None:
        shape, channels = self.geometry, self.geometry.channels
        for row in self.cut.rows_of(task):
            plane = self.x + row.plane * shape.cells * channels
            for window in loop(row.start, row.stop):
                result = (row.number * shape.width.output + window) * channels
                for channel in loop(channels):
                    index = self.indices[result + channel]
                    exists = in_range(index, shape.cells)
                    value = plane[select(exists, index, 0) * channels + channel]
                    self.y[result + channel] = select(exists, value, 0.0)
                    with when(~exists & (index != NO_CELL)):
                        self.objection[0] = 1
