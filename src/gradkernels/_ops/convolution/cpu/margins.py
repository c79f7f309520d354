"""Where the elements are around a tensor whose padding is a copy of its own.

Coordinates are the tensor's, so the padding in front has negative ones. All that a patch meets
besides the *core* is cut into boxes, each of which is a strided view of some memory.

For x that memory is x. Along an axis, the padding's stride is 0 to replicate, reversed to reflect,
and as it is to wrap round:

    replicate   a a│a b c d e│e e      reflect   c b│a b c d e│d c      circular   d e│a b c d e│a b

For dx it is the *rim*, float32 in the workspace: the padding, and the elements that it is a copy
of. `folding.py` adds those up. The rim has a *shell* for each axis, with what lies outside the core
along that axis but inside it along the ones before. So a shell holds all the terms of its sums.

    0 0 0 0 0 0
    1 1 . . 1 1      . the core
    0 0 0 0 0 0
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._cpu.indexing import dense_strides, dot
from gradkernels._cpu.jit import Pointer, loop, select, vector_lanes, when
from gradkernels._cpu.move import move
from gradkernels._cpu.program import Memory, table
from gradkernels._cpu.view import CHANNEL, WIDTH, View
from gradkernels._ops.convolution.cpu.geometry import FeatureMap
from gradkernels._ops.convolution.problem import Axis, Padding

RIM = "rim"
"""The name under which a plan finds it among the call's arrays."""


class Box(NamedTuple):
    """The positions from `lows` up to `highs`, along samples, depth, height and width."""

    lows: Shape
    highs: Shape


class Region(NamedTuple):
    """A box, and the view that has its elements at their coordinates."""

    box: Box
    view: View


class Piece(NamedTuple):
    """A stretch of one axis. Coordinate j of `span` is at place `start + j · direction`."""

    span: range
    start: int = 0
    direction: int = 1


def pieces(axis: Axis) -> list[Piece]:
    """An axis itself, and then its padding at either end, if that is a copy."""
    (before, after), size, last = axis.copies, axis.input, axis.input - 1
    front, back, direction = {
        Padding.REFLECT: (0, 2 * last, -1),
        Padding.CIRCULAR: (size, -size, 1),
    }.get(axis.padding, (0, last, 0))
    ends = (range(-before, 0), front), (range(size, size + after), back)
    return [Piece(range(size)), *(Piece(span, start, direction) for span, start in ends if span)]


def _extent(axis: Axis) -> range:
    return range(-axis.copies[0], axis.input + axis.copies[1])


def _uncopied(axis: Axis) -> range:
    """The elements in the middle of an axis, of which its padding has no copy."""
    before, after = axis.copies
    head, tail = {
        Padding.REFLECT: (before and before + 1, after and after + 1),
        Padding.CIRCULAR: (after, before),
    }.get(axis.padding, (min(before, 1), min(after, 1)))
    return range(head, max(axis.input - tail, head))


class Pieced(NamedTuple):
    """An array, and along each of its spatial axes the pieces that it holds."""

    offset: int
    strides: Shape
    axes: Sequence[Sequence[Piece]]


def shells(dx: FeatureMap) -> tuple[list[Pieced], int]:
    """The rim's shells, which have the channels last, and the elements in all of them."""
    layouts, size = [], 0
    for number, axis in enumerate(dx.padded_axes):
        extent, core = _extent(axis), _uncopied(axis)
        spans = [
            *([_uncopied(outer)] for outer in dx.padded_axes[:number]),
            [range(extent.start, core.start), range(core.stop, extent.stop)],
            *([_extent(inner)] for inner in dx.padded_axes[number + 1 :]),
        ]
        sizes = dx.sizes[0], *(sum(map(len, along)) for along in spans), dx.channels
        layouts.append(Pieced(size, dense_strides(sizes), list(map(_side_by_side, spans))))
        size += math.prod(sizes)
    return layouts, size


def _side_by_side(spans: list[range]) -> list[Piece]:
    places = itertools.accumulate(map(len, spans), initial=0)
    return [Piece(span, at - span.start) for span, at in zip(spans, places, strict=False) if span]


def _box(samples: int, spans: Sequence[range]) -> Box:
    return Box((0, *(span.start for span in spans)), (samples, *(span.stop for span in spans)))


def _rows(samples: int, layout: Pieced) -> Iterator[Shape]:
    """The rows of `Margins.table`, one for each combination of the axes' pieces."""
    sample, *spatial, channel = layout.strides
    for chosen in itertools.product(*layout.axes):
        spans, starts, directions = zip(*chosen, strict=True)
        lows, highs = _box(samples, spans)
        strides = [direction * step for direction, step in zip(directions, spatial, strict=True)]
        yield *lows, *highs, sample, *strides, channel, layout.offset + dot(starts, spatial)


_ROW = 3 * CHANNEL + 2
"""The words in a row of `Margins.table`: four lows, four highs, five strides and an offset."""


@dataclass(frozen=True)
class Margins:
    """The regions around a core. They are data, so one compilation serves all modes."""

    memory: Pointer
    extent: Box
    """The box of the core and the regions together."""
    table: Pointer
    """Each region's box, then its view's strides and offset."""
    count: int

    def meeting(self, box: Box) -> Iterator[Region]:
        """A run-time loop over the regions that overlap `box`."""
        for first in loop(0, self.count * _ROW, _ROW):
            *row, offset = (self.table[first + i] for i in range(_ROW))
            lows, highs, strides = row[:CHANNEL], row[CHANNEL : 2 * CHANNEL], row[2 * CHANNEL :]
            overlaps: Any = True
            for low, high, start, end in zip(lows, highs, *box, strict=True):
                overlaps &= (low < end) & (start < high)
            with when(overlaps):
                view = View(self.memory + offset, tuple(strides))
                yield Region(Box(tuple(lows), tuple(highs)), view)


def move_face(source: View, result: View, sizes: Shape) -> None:
    """`move`, for a box that may be too narrow to be worth transposing. That goes by columns."""
    is_narrow = sizes[WIDTH] < vector_lanes() // 4

    def swapped(values: Shape) -> Shape:
        sample, depth, height, width, channel = values
        rows = select(is_narrow, width, height), select(is_narrow, height, width)
        return sample, depth, *rows, channel

    old, new = (View(view.memory, swapped(view.strides)) for view in (source, result))
    move(old, new, swapped(sizes))


def regions(memory: Memory, tensor: FeatureMap) -> tuple[Box, Margins | None]:
    """A tensor's core, and its margins unless it is padded only with zeros."""
    core, samples, axes = Box((0, 0, 0, 0), tensor.sizes), tensor.sizes[0], tensor.padded_axes
    if not axes:
        return core, None
    if tensor.is_folded:
        name, core = RIM, _box(samples, list(map(_uncopied, axes)))
        rows = [row for shell in shells(tensor)[0] for row in _rows(samples, shell)]
    else:
        name = tensor.name
        _core, *rows = _rows(samples, Pieced(0, tensor.strides, list(map(pieces, axes))))
    extent = _box(samples, list(map(_extent, axes)))
    return core, Margins(memory.array(name), extent, table(sum(rows, ())), len(rows))


class Part(NamedTuple):
    """One of the tensors that a concatenation is made of, at its coordinates in the whole."""

    region: Region
    first_channel: int
    end_channel: int

    def holds(self, index: Shape) -> Any:
        """Whether the element at `index`, channel included, is in this part."""
        lows, highs = self.region.box
        along = zip((*lows, self.first_channel), index, (*highs, self.end_channel), strict=True)
        return functools.reduce(operator.and_, ((a <= i) & (i < b) for a, i, b in along))


def parts_of(memory: Memory, tensor: FeatureMap) -> tuple[Part, ...]:
    """Empty unless the tensor is a concatenation."""
    found = []
    for number, part in enumerate(tensor.parts):
        own, whole = (*part.sizes, part.channels), (*tensor.sizes, tensor.channels)
        lows = [number * (total - size) for size, total in zip(own, whole, strict=True)]
        highs = list(map(operator.add, lows, own))
        start = memory.element(part.name, -dot(lows, part.strides))
        box = Box(tuple(lows[:CHANNEL]), tuple(highs[:CHANNEL]))
        found.append(Part(Region(box, View(start, part.strides)), lows[CHANNEL], highs[CHANNEL]))
    return tuple(found)
