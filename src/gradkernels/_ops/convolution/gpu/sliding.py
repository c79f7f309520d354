"""A filter gradient in the kernels' terms: a fixed array, a sliding one, and boxes of positions."""

import itertools
import math
from typing import NamedTuple

from gradkernels._core.plan import Setting
from gradkernels._gpu.tiles import ceiling
from gradkernels._ops.convolution.problem import Axis, FilterGradient


class Factor(NamedTuple):
    """One of the two arrays whose products are summed: x or dy."""

    name: str
    channels: int
    """The channels of a group."""
    channels_last: bool
    filter_step: int
    """The stride between its channels in dw."""


class SlidingSum(NamedTuple):
    """The sum of dw. An axis's `output` is the fixed array's size, and `input` the other's."""

    batch: int
    groups: int
    fixed: Factor
    sliding: Factor
    axes: tuple[Axis, ...]
    tap_step: int
    group_step: int

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The fixed array's batch, depth, height and width."""
        return self.batch, *(axis.output for axis in self.axes)

    @property
    def same_columns(self) -> bool:
        """Whether column w of one array only ever meets column w of the other."""
        return _is_pointwise(self.axes[2])

    def reach(self, box: int) -> int:
        """A bound on any coordinate that a box with sides up to `box` computes."""
        return max(
            (a.output + box) * a.stride + a.taps * abs(a.dilation) + abs(a.before)
            for a in self.axes
        )

    def exchanged(self) -> "SlidingSum":
        """The same sums with the arrays' roles exchanged. Needs strides of 1."""
        axes = tuple(Axis(a.output, a.input, a.taps, 1, -a.dilation, -a.before) for a in self.axes)
        return self._replace(fixed=self.sliding, sliding=self.fixed, axes=axes)

    def boxes(self, box: tuple[int, ...]) -> int:
        """How many boxes of this shape cover the fixed array."""
        return math.prod(map(ceiling, self.sizes, box))

    def best_box(self, positions: int, run: int) -> tuple[int, ...]:
        """The shape, at least `run` wide, that takes the fewest boxes; of those, the widest."""
        sides = [1 << shift for shift in range(positions.bit_length())]
        shapes = (
            (positions // (depth * height * width), depth, height, width)
            for width, height, depth in itertools.product(reversed(sides), repeat=3)
            if width >= run and depth * height * width <= positions
        )
        return min(shapes, key=self.boxes)


def _is_pointwise(axis: Axis) -> bool:
    return (axis.taps, axis.stride, axis.before, axis.input) == (1, 1, 0, axis.output)


def _merged(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Pointwise inner axes make one long row."""
    depth, height, width = axes
    for _ in range(2):
        if _is_pointwise(height) and _is_pointwise(width):
            size = height.input * width.input
            depth, height, width = Axis(1, 1, 1, 1, 1, 0), depth, Axis(size, size, 1, 1, 1, 0)
    return depth, height, width


def sliding_sum(problem: FilterGradient, setting: Setting) -> SlidingSum:
    """State a filter gradient with dy fixed and x sliding."""
    shape, letters = problem.results[0].shape, problem.filter_format
    step = {letter: math.prod(shape[axis + 1 :]) for axis, letter in enumerate(letters)}

    def side(name: str, channels: int, letter: str) -> Factor:
        # One channel is both layouts at once, and memory then runs along the width.
        last = setting.buffers[name].channels_last and channels * problem.groups > 1
        return Factor(name, channels, last, step[letter])

    return SlidingSum(
        problem.batch,
        problem.groups,
        side("out_backprop", problem.group_outputs, "N"),
        side("x", problem.group_inputs, "C"),
        _merged(problem.axes),
        step["W"],
        step["N"] * problem.group_outputs,
    )
