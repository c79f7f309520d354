"""What a library would take that has a direct kernel made for each layer, in the model's prices.

It multiplies no padding, reads a channels-last tensor where it lies, and reorders the filter.
oneDNN is close to that in a float32 forward, and often far slower otherwise.
"""

import math

from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div
from gradkernels._ops.convolution.cpu.costs import packing_cycles
from gradkernels._ops.convolution.cpu.direct.runs import runs_apart, runs_together, terms
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.prices import prices


def rival_cycles(geometry: Geometry) -> float:
    """The cycles of such a library, for a channels-last forward that is not depthwise."""
    (groups, inputs, outputs), price, lanes = geometry.channels, prices(), target.current().lanes
    source, result = geometry.source, geometry.result
    live = source.sizes[0] * math.prod(
        terms(runs_apart(taps, runs_together(taps, None), size))
        for taps, size in zip(geometry.axes, source.sizes[1:], strict=True)
    )
    per_term = groups * inputs * ceil_div(outputs, lanes) * (0.5 + price.broadcast / 4)
    read = min(math.prod(source.sizes), live) * source.channels
    elements = read + math.prod(result.sizes) * result.channels
    fetching = elements * price.fetched_element
    return live * per_term + fetching + packing_cycles(geometry.filter.size)
