"""The ways in which a direct forward can go through its terms and its tensors."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradkernels._core.caching import cached_property
from gradkernels._cpu import target
from gradkernels._cpu.product import ROW_MULTIPLE
from gradkernels._cpu.view import WIDTH
from gradkernels._ops.convolution.cpu.direct.layout import Along
from gradkernels._ops.convolution.cpu.direct.placement import fits_in_place
from gradkernels._ops.convolution.cpu.direct.runs import AxisRun, runs_apart, runs_together, terms
from gradkernels._ops.convolution.cpu.geometry import FeatureMap, Geometry

_MOST_ALIGNED_LEFT, _MOST_ALIGNED_RIGHT = 512, 64
"""The largest powers of two among the factors of x's and of dy's channels, for a filter gradient to
read them in place. Beyond these, a product's positions fall into too few sets of the caches."""

_MOST_GAPS = 8
"""The longest stride whose phases share a patch although some have no taps."""


@dataclass(frozen=True)
class Route:
    """What is settled before the search for a brick, since it sets the order of the sums."""

    geometry: Geometry
    along: Along
    runs: Sequence[Sequence[AxisRun]]
    writes_in_place: bool
    reads_in_place: bool = False
    reads_padding: bool = True
    axes_apart: int = 0
    """Along so many axes the taps are apart, so that one phase of the result has several runs."""

    @cached_property
    def run_count(self) -> int:
        return math.prod(map(len, self.runs))

    @cached_property
    def _gaps(self) -> list[bool]:
        """Whether each axis has phases without taps, as where a stride exceeds the filter."""
        return [len(set(taps.phases)) < taps.result_stride for taps in self.geometry.axes]

    @cached_property
    def interleaved(self) -> tuple[bool, ...]:
        """The axes along which the result's patch holds all phases together.

        That spares the tensor's rows a pass for each phase, and fills phases that have no taps.
        """
        if self.writes_in_place or self.along is Along.POSITIONS:
            return (self.writes_in_place,) * 3
        along = enumerate(zip(self.geometry.axes, self._gaps, strict=True), 1)
        return tuple(
            t.result_stride <= _MOST_GAPS if gaps else a == WIDTH for a, (t, gaps) in along
        )

    @property
    def segments(self) -> int:
        """How many segments the result's patch has."""
        along = zip(self.geometry.axes, self.interleaved, strict=True)
        return math.prod(1 if together else len(set(taps.phases)) for taps, together in along)

    @property
    def leaves_gaps(self) -> bool:
        """Whether some of the result is in no patch."""
        return any(map(operator.gt, self._gaps, self.interleaved))

    @property
    def adds_up(self) -> bool:
        """Whether an element of the result's patch may be in several runs, or in none."""
        return self.axes_apart > 0 or any(map(operator.and_, self._gaps, self.interleaved))


def filter_gradient_route(geometry: Geometry, along: Along) -> Route:
    """How a filter gradient meets x and dy. Its product needs dy's positions evenly spaced."""
    if along is Along.GROUPS:
        return next(routes(geometry, along))
    (_, inputs, outputs), lanes = geometry.channels, target.current().lanes
    is_row = along is Along.OUTPUTS and geometry.is_one_row

    def suits(tensor: FeatureMap, most_aligned: int) -> bool:
        return is_row and fits_in_place(tensor) and tensor.channels % (2 * most_aligned) > 0

    has_whole_tiles = inputs % ROW_MULTIPLE == 0 or inputs <= lanes
    x_in_place = has_whole_tiles and suits(geometry.source, _MOST_ALIGNED_LEFT)
    dy_in_place = outputs % lanes == 0 and suits(geometry.result, _MOST_ALIGNED_RIGHT)
    together = [runs_together(taps, None) for taps in geometry.axes]
    return Route(geometry, along, together, dy_in_place, x_in_place)


def routes(geometry: Geometry, along: Along) -> Iterator[Route]:
    """The routes with all taps together, and then apart up to each axis with zero padding."""
    source, result, axes = geometry.source, geometry.result, geometry.axes
    is_whole = geometry.channels.outputs % target.current().lanes == 0 or along is Along.GROUPS
    writes_in_place = along is not Along.POSITIONS and is_whole and fits_in_place(result)
    together = list(map(runs_together, axes, result.sizes[1:] if writes_in_place else (None,) * 3))
    if along is Along.GROUPS:  # A window slides forwards, also in an input gradient.
        together[-1] = [
            run._replace(taps=tuple(sorted(run.taps, key=axes[-1].shifts.__getitem__)))
            for run in together[-1]
        ]
        reading = fits_in_place(source), bool(source.padded_axes)
        yield Route(geometry, along, together, writes_in_place, *reading)
        return
    if along is Along.POSITIONS or source.padded_axes:
        yield Route(geometry, along, together, writes_in_place)
        return
    apart = list(map(runs_apart, axes, together, source.sizes[1:]))
    counts = [0, *(axis + 1 for axis in range(3) if terms(apart[axis]) < terms(together[axis]))]
    for count in counts:
        runs, reads_padding = apart[:count] + together[count:], count < counts[-1]
        reading = not reads_padding and fits_in_place(source), reads_padding
        yield Route(geometry, along, runs, writes_in_place, *reading, count)
