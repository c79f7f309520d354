"""The ways in which a direct forward can go through its terms and its tensors."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradkernels._core.caching import cached_property
from gradkernels._cpu import target
from gradkernels._cpu.indexing import round_up
from gradkernels._cpu.product import MOST_ROWS, Lanes
from gradkernels._cpu.view import WIDTH
from gradkernels._ops.convolution.cpu.direct.placement import fits_in_place
from gradkernels._ops.convolution.cpu.direct.runs import (
    AxisRun,
    Span,
    runs_apart,
    runs_together,
    terms,
)
from gradkernels._ops.convolution.cpu.geometry import Geometry, Taps

_WIDEST_WINDOW = 7
"""The most taps that share their loads. Their weights and a tile's sums fit in 16 registers."""

_MOST_GAPS = 8
"""The longest stride whose phases share a patch although some have no taps."""


@dataclass(frozen=True)
class Route:
    """What is settled before the search for a brick, since it sets the order of the sums."""

    geometry: Geometry
    lanes: Lanes
    runs: Sequence[Sequence[AxisRun]]
    window: int
    """The taps along the width that share their loads."""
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
        if self.writes_in_place or not self.lanes.hold_columns:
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


def _window(taps: Taps) -> int:
    """The taps that share their loads: in a depthwise layer, all of a short and dense row."""
    count = len(taps.shifts)
    is_dense = max(taps.shifts) - min(taps.shifts) < count <= _WIDEST_WINDOW
    return count if is_dense and taps.source_stride == taps.result_stride == 1 else 1


def routes(geometry: Geometry, lanes: Lanes) -> Iterator[Route]:
    """The routes with all taps together, and then apart up to each axis with zero padding."""
    source, result, axes = geometry.source, geometry.result, geometry.axes
    window = _window(axes[-1]) if lanes is Lanes.DIAGONAL else 1
    width = round_up(axes[-1].positions, MOST_ROWS if window > 1 else 1)
    is_whole = (
        geometry.channels.outputs % target.current().lanes == 0 and width == axes[-1].positions
    )
    writes_in_place = lanes.hold_columns and is_whole and fits_in_place(result)
    together = list(map(runs_together, axes, result.sizes[1:] if writes_in_place else (None,) * 3))
    if window > 1:  # It slides forwards, also in an input gradient, and over whole tiles.
        taps = sorted(range(window), key=axes[-1].shifts.__getitem__)
        together[-1] = [AxisRun(tuple(taps), axes[-1].phases[0], Span(0, width))]
    if lanes is not Lanes.COLUMNS or source.padded_axes:
        yield Route(geometry, lanes, together, window, writes_in_place)
        return
    apart = list(map(runs_apart, axes, together, source.sizes[1:]))
    counts = [0, *(axis + 1 for axis in range(3) if terms(apart[axis]) < terms(together[axis]))]
    for count in counts:
        runs, reads_padding = apart[:count] + together[count:], count < counts[-1]
        reading = not reads_padding and fits_in_place(source), reads_padding
        yield Route(geometry, lanes, runs, window, writes_in_place, *reading, count)
