"""The CPU implementations of max pooling."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Caution, Implementations, Setting
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, even_step
from gradkernels._cpu.program import Memory, Program, Step
from gradkernels._ops.resampling.maxima.cpu import forward
from gradkernels._ops.resampling.maxima.cpu.geometry import Geometry, RowTasks, narrowest_lanes
from gradkernels._ops.resampling.maxima.cpu.lookup import LookUp
from gradkernels._ops.resampling.maxima.cpu.scatter import Scatter, Tile
from gradkernels._ops.resampling.maxima.problem import Axis, Gradient, Lookup, Maxima, Windows

_TASK_CYCLES = 20_000
_LONGEST_STRIDE = 8
_MOST_UNROLLED = 3
_MOST_VECTORS = 4
_LONGEST_FLOAT32_SUM = 256


def _taps(axes):
    return math.prod(min(axis.kernel, ceil_div(axis.input, axis.dilation)) for axis in axes)


def _cut(shape, cycles, multiple=1):
    sizes = shape.planes, *(axis.output for axis in shape.axes)
    return RowTasks.of(sizes, int(_TASK_CYCLES / cycles), multiple)


def _forward(kind, setting, shape, cycles, multiple, *own):
    memory, cut = Memory(setting), _cut(shape, cycles, multiple)
    windows = shape.planes * shape.windows
    count, run = (
        windows * shape.channels,
        shape.channels if shape.channels > 1 else shape.width.output,
    )
    y = memory.written_once("y", count, run)
    indices = memory.written_once("indices", count, run) if "indices" in setting.buffers else None
    kernel = kind(memory.array("x"), y, indices, shape, cut, shape.index_type, *own)
    return Program(str(cut), memory, [Step(kernel, cut.tasks, windows * cycles)])


def _row_cycles(shape):
    width = shape.width
    lanes = narrowest_lanes(width.output)
    tap = 4 + width.stride if width.stride <= _LONGEST_STRIDE else 3 * lanes
    return (
        ceil_div(width.output, lanes)
        * (15 + _taps(shape.axes[:2]) * width.kernel * tap)
        / width.output
    )


def _wide(problem, setting):
    shape = Geometry.of(problem, setting)
    if shape.channels > 1:
        raise DeclinedError("the memory is channels-last")
    if any(axis.dilation > 1 for axis in shape.axes):
        raise DeclinedError("the windows are dilated")
    cycles = 40 + 7 * _taps(shape.axes[:2]) * ceil_div(_taps([shape.width]), target.current().lanes)
    if cycles > _row_cycles(shape) and not setting.forced:
        raise DeclinedError("the windows are narrow")
    return _forward(forward.MaxAlongTaps, setting, shape, cycles, 1)


def _direct(problem, setting):
    shape = Geometry.of(problem, setting)
    if shape.channels > 1:
        lanes = narrowest_lanes(shape.channels)
        vectors = ceil_div(shape.channels, lanes)
        own = lanes, even_step(vectors, _MOST_VECTORS), shape.channels < lanes
        cycles = 15 + 4 * vectors * _taps(shape.axes)
        return _forward(forward.MaxAlongChannels, setting, shape, cycles, 1, *own)
    width, lanes = shape.width, narrowest_lanes(shape.width.output)
    stride = width.stride if width.stride <= _LONGEST_STRIDE else None
    taps = (
        width.kernel if stride and width.dilation == 1 and width.kernel <= _MOST_UNROLLED else None
    )
    return _forward(
        forward.MaxAlongRows, setting, shape, _row_cycles(shape), lanes, lanes, stride, taps
    )


class _Checked(Program):
    def __init__(self, problem, *arguments):
        super().__init__(*arguments)
        self.fallback, self._problem = None, problem

    def run(self, addresses, workspace):
        try:
            super().run(addresses, workspace)
        except DeclinedError:
            raise self._problem.out_of_range() from None


def _tiles(shape, floats):
    sizes = shape.planes, *(axis.input for axis in shape.axes)
    strides = 1, *(axis.stride for axis in shape.axes)
    for channels in {min(shape.channels, most) for most in (floats, 64, 16)}:
        cut = next(i for i in range(4) if math.prod(sizes[i + 1 :]) * channels <= floats)
        most = floats // (math.prod(sizes[cut + 1 :]) * channels)
        step = even_step(sizes[cut], most, strides[cut] if strides[cut] <= most else 1)
        yield Tile(*[1] * cut, min(step, sizes[cut]), *sizes[cut + 1 :], channels)


def _visits(axis, step):
    if step >= axis.input:
        return 1
    if axis.reach < axis.stride and not (axis.padding or step % axis.stride):
        return 1
    return min(1 + axis.reach / step, ceil_div(axis.input, step))


def _scatter_cycles(shape, tile):
    visits = shape.windows * math.prod(map(_visits, shape.axes, tile[1:4]))
    each = (0.2 if math.prod(tile) <= 8192 else 0.3) * shape.cells + 2 * visits
    return shape.planes * shape.channels * each * (1 if tile.channels == shape.channels else 1.5)


def _scatter(problem, setting):
    shape, memory = Geometry.of(problem, setting), Memory(setting)
    trusts = setting.caution < Caution.STRICT
    budgets = (4096, 8192, 32768, target.current().cache_bytes // 8) if trusts else (1 << 20,)

    def time(tile):
        tasks = math.prod(tile.counts(shape))
        return _scatter_cycles(shape, tile) * ceil_div(tasks, setting.threads) / tasks

    tile = min((tile for floats in budgets for tile in _tiles(shape, floats)), key=time)
    tasks, size = math.prod(tile.counts(shape)), math.prod(tile)
    is_whole = tile.channels == shape.channels
    run = math.gcd(
        size if is_whole else tile.channels,
        *(n * shape.channels for n in ((shape.cells, shape.width.input) if is_whole else (1,))),
    )
    dx = memory.written_once("dx", shape.planes * shape.cells * shape.channels, run)
    terms = math.prod(min(axis.output, axis.reach // axis.stride + 1) for axis in shape.axes)
    summed_in = DType.FLOAT64 if terms > _LONGEST_FLOAT32_SUM else DType.FLOAT32
    in_place = dx.dtype is summed_in and is_whole and not dx.streams
    lanes = narrowest_lanes(shape.channels if shape.channels > 1 else shape.windows)
    kernel = Scatter(
        memory.array("grad_output"),
        memory.array("indices"),
        dx,
        memory.objection(Caution.STRICT),
        None if in_place else memory.scratch(size, summed_in),
        memory.scratch(lanes, DType.INT32),
        memory.scratch(lanes),
        shape,
        tile,
        lanes,
        shape.channels > 1,
        trusts,
    )
    arguments = (
        f"{tasks} tiles of {'×'.join(map(str, tile))}",
        memory,
        [Step(kernel, tasks, _scatter_cycles(shape, tile))],
    )
    return Program(*arguments) if trusts else _Checked(problem, *arguments)


def _lookup(problem, setting):
    shape, memory = Geometry.of(problem, setting), Memory(setting)
    cycles = 4 * shape.channels
    cut = _cut(shape, cycles)
    arrays = map(memory.array, ("x", "indices", "y"))
    kernel = LookUp(*arrays, memory.objection(Caution.STRICT), shape, cut)
    return _Checked(
        problem, str(cut), memory, [Step(kernel, cut.tasks, shape.planes * shape.windows * cycles)]
    )


IMPLEMENTATIONS: dict[type[Windows], Implementations] = {
    Maxima: {"wide": _wide, "direct": _direct},
    Gradient: {"direct": _scatter},
    Lookup: {"direct": _lookup},
}
