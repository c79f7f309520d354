"""What a library would take that has a direct kernel made for each layer, in the model's prices.

It multiplies no padding, reads a channels-last tensor where it lies, and reorders any other and the
filter. oneDNN is close to that in a channels-last forward, and often far slower otherwise.
"""

import math

from gradkernels._cpu import target
from gradkernels._cpu.indexing import ceil_div
from gradkernels._ops.convolution.cpu.costs import packing_cycles
from gradkernels._ops.convolution.cpu.direct.runs import runs_apart, runs_together, terms
from gradkernels._ops.convolution.cpu.geometry import Geometry
from gradkernels._ops.convolution.cpu.prices import prices


def rival_cycles(geometry: Geometry, terms_per_lane: int) -> float:
    """The cycles of a library whose instructions add so many products to each lane."""
    (groups, inputs, outputs), price, lanes = geometry.channels, prices(), target.current().lanes
    source, result = geometry.source, geometry.result
    live = source.sizes[0] * math.prod(
        terms(runs_apart(taps, runs_together(taps, None), size))
        for taps, size in zip(geometry.axes, source.sizes[1:], strict=True)
    )
    if inputs == outputs == 1:
        per_term = ceil_div(groups, lanes) * (0.5 + price.channel_vector / 2)
    else:
        vectors = groups * ceil_div(inputs, terms_per_lane) * ceil_div(outputs, lanes)
        per_term = vectors * (0.5 + price.broadcast / 4)
    read = min(math.prod(source.sizes), live) * source.channels
    elements = read + math.prod(result.sizes) * result.channels
    per_element = price.fetched_element
    if not source.channels_last:
        per_element += 2 * price.fetched_element + price.transposed_vector / lanes
    return live * per_term + elements * per_element + packing_cycles(geometry.filter.size)
