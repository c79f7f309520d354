"""Single terms x · dy of a filter gradient, read from the tensors at random positions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from gradkernels._core.arguments import Shape
from gradkernels._cpu.jit import Var, when
from gradkernels._cpu.program import Memory
from gradkernels._cpu.view import View
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.margins import Part, parts_of


class Random:
    """Knuth's linear congruential generator. It starts alike on every call."""

    def __init__(self) -> None:
        self._state = Var(1)

    def below(self, bound: int) -> int:
        self._state.value = self._state.value * 6364136223846793005 + 1442695040888963407
        return (self._state.value >> 33) * bound >> 31


class _Window(NamedTuple):
    """One axis: tap k of position p meets x[p · stride + first + k · dilation]."""

    taps: int
    stride: int
    first: int
    dilation: int
    size: int
    """The length of x along the axis."""


@dataclass(frozen=True)
class Terms:
    """The two operands. Padding of any mode counts as zeros."""

    x: View
    joined: tuple[Part, ...]
    """The parts that stand in for x, if it is a concatenation."""
    dy: View
    positions: Shape
    windows: tuple[_Window, ...]

    @staticmethod
    def of(geometry: Geometry, memory: Memory) -> "Terms":
        windows = []
        for taps, size in zip(geometry.axes, geometry.source.sizes[1:], strict=True):
            first, count = taps.shifts[0], len(taps.shifts)
            dilation = taps.shifts[1] - first if count > 1 else 1
            windows.append(_Window(count, taps.source_stride, first, dilation, size))
        x, dy = (View(memory.array(a.name), a.strides) for a in (geometry.source, geometry.result))
        return Terms(x, parts_of(memory, geometry.source), dy, geometry.positions, tuple(windows))

    @property
    def taps(self) -> Shape:
        """The numbers of taps along each axis."""
        return tuple(window.taps for window in self.windows)

    def draw(self, random: Random) -> list[int]:
        """A random position."""
        return [random.below(size) for size in self.positions]

    def dy_at(self, position: list[int], output: int) -> Any:
        return self.dy.at((*position, output)).memory[0]

    def x_at(self, position: list[int], tap: Shape, input: int) -> Any:
        """What a tap meets at a position."""
        index, is_inside, x = [position[0]], True, Var(0.0)
        for window, p, k in zip(self.windows, position[1:], tap, strict=True):
            index.append(p * window.stride + window.first + k * window.dilation)
            is_inside &= (index[-1] >= 0) & (index[-1] < window.size)
        place = *index, input
        sources = [(part.holds(place), part.region.view) for part in self.joined]
        for is_there, view in sources or [(is_inside, self.x)]:
            with when(is_there):
                x.value = view.at(place).memory[0]
        return x.value
