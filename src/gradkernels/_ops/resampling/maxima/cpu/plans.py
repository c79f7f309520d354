"""The CPU implementations of max pooling."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gradkernels._core.dtypes import DType
from gradkernels._core.errors import DeclinedError
from gradkernels._core.plan import Caution, Implementations, Setting
from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div, even_step, round_up
from gradkernels._cpu.jit import Pointer
from gradkernels._cpu.kernel import Kernel
from gradkernels._cpu.program import Memory, Program, Step, table
from gradkernels._ops.resampling.cpu.tasks import RowTasks
from gradkernels._ops.resampling.maxima.cpu import costs, forward, spread
from gradkernels._ops.resampling.maxima.cpu.geometry import Geometry, narrowest_lanes
from gradkernels._ops.resampling.maxima.cpu.scatter import LookUp, Scatter, Tile
from gradkernels._ops.resampling.maxima.problem import Axis, Gradient, Lookup, Maxima, Windows

_TASK_CYCLES = 20_000
"""The cycles of a task: far more than starting one, far fewer than a call worth two threads."""

_MOST_UNROLLED = 3
"""The most taps of a row that are unrolled. Each number is a kernel, and few networks have more."""

_MOST_VECTORS = 4
"""The most vectors of channels at a time: enough to hide a comparison's latency and the loops."""

_LONGEST_FLOAT32_SUM = 256
"""The most windows over one cell whose gradients are added in float32. More take float64."""

_UNTRUSTED_TILE = 1 << 20
"""The floats in a tile where indices may point anywhere. Each visits all its plane's windows."""


def _cut(shape: Geometry, cycles: float, multiple: int = 1, width: int | None = None) -> RowTasks:
    """Tasks over rows of windows, or of `width` other positions, that take `cycles` each."""
    sizes = shape.planes, shape.depth.output, shape.height.output, width or shape.width.output
    return RowTasks.of(sizes, int(_TASK_CYCLES / cycles), multiple)


def _forward(
    kind: Callable[..., Kernel], setting: Setting, shape: Geometry, cycles: float, *own: Any
) -> Program:
    """The plan for a forward kernel that takes `cycles` for a window, and has `own` fields."""
    lanes = narrowest_lanes(shape.width.output) if kind is forward.MaxAlongRows else 1
    memory, cut, count = Memory(setting), _cut(shape, cycles, lanes), shape.results
    run = shape.channels if kind is forward.MaxAlongChannels else shape.width.output
    y = memory.written_once("y", count, run)
    indices = memory.written_once("indices", count, run) if "indices" in setting.buffers else None
    kernel = kind(memory.array("x"), y, indices, shape, cut, shape.index_type, *own)
    return Program(
        str(cut), memory, [Step(kernel, cut.tasks, shape.planes * shape.windows * cycles)]
    )


def _wide(problem: Maxima, setting: Setting) -> Program:
    shape = Geometry.of(problem, setting)
    if shape.channels > 1:
        raise DeclinedError("the memory is channels-last")
    if any(axis.dilation > 1 for axis in shape.axes):
        raise DeclinedError("the windows are dilated")
    if (cycles := costs.along_taps(shape)) > costs.along_rows(shape) and not setting.forced:
        raise DeclinedError("the windows are narrow")
    return _forward(forward.MaxAlongTaps, setting, shape, cycles)


def _direct(problem: Maxima, setting: Setting) -> Program:
    shape = Geometry.of(problem, setting)
    # Along rows every tap takes time, even one that meets nothing but padding.
    if shape.channels > 1 or costs.is_mostly_padding(shape.width):
        lanes, cycles = narrowest_lanes(shape.channels), costs.along_channels(shape)
        vectors = even_step(ceil_div(shape.channels, lanes), _MOST_VECTORS)
        own = lanes, vectors, shape.channels < lanes
        return _forward(forward.MaxAlongChannels, setting, shape, cycles, *own)
    width, lanes, cycles = shape.width, narrowest_lanes(shape.width.output), costs.along_rows(shape)
    stride = width.stride if width.stride <= costs.LONGEST_STRIDE else None
    unrolls = stride and width.dilation == 1 and width.kernel <= _MOST_UNROLLED
    taps = width.kernel if unrolls else None
    return _forward(forward.MaxAlongRows, setting, shape, cycles, lanes, stride, taps)


def _columns(width: Axis, lanes: int) -> Pointer:
    """The table `SpreadAlongRows.columns`: [vector of strides, tap, lane]."""
    shifts, phases = np.array(spread.taps_of(*width[2:])).T[:, :, None]
    steps = np.arange(round_up(ceil_div(width.input, width.stride), lanes)).reshape(-1, 1, lanes)
    windows, columns = steps - shifts, steps * width.stride + phases
    exists = (windows >= 0) & (windows < width.output) & (columns < width.input)
    return table(np.where(exists, columns, -(2**31)), DType.INT32)


def _spread(problem: Gradient, setting: Setting) -> Program:
    shape, memory = Geometry.of(problem, setting), Memory(setting)
    if setting.caution >= Caution.STRICT:
        raise DeclinedError("indices may lie outside their windows")
    if (cycles := costs.spread(shape)) == math.inf:
        raise DeclinedError("the windows or the channels do not fit its vectors")
    if cycles > costs.scatter(shape) and not setting.forced:
        raise DeclinedError("the rows are short, or the windows overlap much")
    width, lanes = shape.width, costs.spread_lanes(shape)
    kind: Callable[..., Kernel]
    own: list[Any]
    if shape.channels > 1:
        room = target.current().registers // (4 * math.prod(shape.overlaps))
        vectors = max(n for n in (1, 2, _MOST_VECTORS) if n <= max(room, 1))
        vectors = math.gcd(vectors, shape.channels // lanes)
        kind, own = spread.SpreadAlongChannels, [vectors]
        steps, multiple, run = width.output, 1, vectors * lanes
    else:
        kind, own = spread.SpreadAlongRows, [_columns(width, lanes), width[2:]]
        steps, multiple = ceil_div(width.input, width.stride), lanes
        run = math.gcd(width.input, lanes * width.stride)
    boxes = shape.planes * shape.depth.output * shape.height.output * steps
    cut = _cut(shape, cycles / boxes, multiple, steps)
    sources = memory.array("grad_output"), memory.array("indices")
    results = memory.written_once("dx", shape.elements, run), memory.objection(Caution.STRICT)
    ends = tuple(map(spread.ends_within_box, shape.axes))
    kernel = kind(*sources, *results, shape, cut, shape.overlaps, ends, lanes, *own)
    return Program(str(cut), memory, [Step(kernel, cut.tasks, cycles)])


class _Checked(Program):
    """A program that raises for an index out of range, where others would fall back."""

    def __init__(self, problem: Windows, tiling: str, memory: Memory, step: Step) -> None:
        super().__init__(tiling, memory, [step])
        self.fallback, self._problem = None, problem

    def objection(self) -> Exception:
        return self._problem.out_of_range()


def _tiles(shape: Geometry, floats: int) -> Iterator[Tile]:
    """The largest tiles of at most `floats` elements: with all channels, and with 64 or 16."""
    sizes = shape.planes, *(axis.input for axis in shape.axes)
    strides = 1, *(axis.stride for axis in shape.axes)
    for channels in sorted({min(shape.channels, most) for most in (floats, 64, 16)}):
        cut = next(i for i in range(4) if math.prod(sizes[i + 1 :]) * channels <= floats)
        most = floats // (math.prod(sizes[cut + 1 :]) * channels)
        step = even_step(sizes[cut], most, strides[cut] if strides[cut] <= most else 1)
        yield Tile._make([*[1] * cut, min(step, sizes[cut]), *sizes[cut + 1 :], channels])


def _best_tile(shape: Geometry, budgets: Sequence[int], threads: int) -> Tile:
    """The fastest tile. It may depend on the threads, as no tile changes a sum's order."""

    def time(tile: Tile) -> float:
        tasks = math.prod(tile.counts(shape))
        return costs.scatter(shape, tile) * ceil_div(tasks, threads) / tasks

    return min((tile for floats in budgets for tile in _tiles(shape, floats)), key=time)


def _scatter(problem: Gradient, setting: Setting) -> Program:
    shape, memory, cpu = Geometry.of(problem, setting), Memory(setting), target.current()
    trusts = setting.caution < Caution.STRICT
    budgets = (8192, 4096, 32768, cpu.cache_bytes // 8) if trusts else (_UNTRUSTED_TILE,)
    tile = _best_tile(shape, budgets, setting.threads)
    tasks, size = math.prod(tile.counts(shape)), math.prod(tile)
    is_whole = tile.channels == shape.channels
    lengths = (size, shape.width.input * shape.channels) if is_whole else (shape.channels, tile[4])
    dx = memory.written_once("dx", shape.elements, math.gcd(*lengths))
    is_long = math.prod(shape.overlaps) > _LONGEST_FLOAT32_SUM
    summed_in = DType.FLOAT64 if is_long else DType.FLOAT32
    in_place = dx.dtype is summed_in and is_whole and not dx.streams
    batch = memory.scratch(cpu.lanes, DType.INT32), memory.scratch(cpu.lanes)
    kernel = Scatter(
        memory.array("grad_output"),
        memory.array("indices"),
        dx,
        memory.objection(Caution.STRICT),
        None if in_place else memory.scratch(size, summed_in),
        batch if shape.channels >= cpu.lanes else None,
        shape,
        tile,
        shape.channels > 1,
        trusts,
    )
    tiling = f"{tasks} tiles of {'×'.join(map(str, tile))}"
    step = Step(kernel, tasks, costs.scatter(shape, tile))
    return Program(tiling, memory, [step]) if trusts else _Checked(problem, tiling, memory, step)


def _lookup(problem: Lookup, setting: Setting) -> Program:
    shape, memory = Geometry.of(problem, setting), Memory(setting)
    cut = _cut(shape, cycles := 4 * shape.channels)
    x, indices, y = map(memory.array, ("x", "indices", "y"))
    kernel = LookUp(x, indices, y, memory.objection(Caution.STRICT), shape, cut)
    step = Step(kernel, cut.tasks, shape.planes * shape.windows * cycles)
    return _Checked(problem, str(cut), memory, step)


IMPLEMENTATIONS: dict[type[Windows], Implementations] = {
    Maxima: {"wide": _wide, "direct": _direct},
    Gradient: {"spread": _spread, "direct": _scatter},
    Lookup: {"direct": _lookup},
}
