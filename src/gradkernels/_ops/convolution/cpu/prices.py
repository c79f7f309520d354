"""The cost model's constants. tools/fit_costs.py fits them on the processor at hand."""

from typing import NamedTuple

from gradkernels._cpu import target


class Prices(NamedTuple):
    """What each kind of work costs. A cycle is the time of two vector multiply-adds.

    The defaults suit AMD's Zen, and serve wherever nothing better is known.
    """

    product_call: float = 100.0
    tile_store: float = 2.0
    """Storing a vector of a register tile. Each of its rows counts as two more."""
    broadcast: float = 0.15
    """Loading a scalar of the left matrix, besides its multiply-adds."""
    shifted_vector: float = 1.0
    """Loading a vector of positions, which straddles two cache lines."""
    channel_vector: float = 1.1
    """Loading a vector of a depthwise layer's channels."""
    summed_lanes: float = 1.1
    """A factor on products of two matrices of vectors, both from the second-level cache."""
    crowding: float = 0.08
    """The share by which a direct product slows down when its patches outgrow the cache."""
    listed_row: float = 2.0
    patch: float = 300.0
    copied_vector: float = 2.0
    transposed_vector: float = 4.0
    single_element: float = 1.5
    fetched_element: float = 0.25
    """Fetching an element from beyond the second-level cache."""
    jump: float = 60.0
    """The latency that shows where a patch's part of the tensor stops being contiguous."""
    partial_position: float = 2.0
    """A position of a channels-last tensor of which a patch takes only some channels."""
    spilled_patch: float = 2.0
    """A vector of a direct patch, for each doubling of the patches beyond the cache."""
    packed_weight: float = 0.5
    spilled_weight: float = 0.2
    """A weight, for each doubling of the packed filter beyond half the second-level cache."""
    reread_weight: float = 0.1
    """Every brick of a direct forward goes through the packed filter."""
    transformed_vector: float = 2.5
    """Written to a level of Winograd's scratch and read again, in cache."""
    spilled_vector: float = 2.5
    """A transformed vector, for each doubling of the scratch beyond half the second-level cache."""
    distant_vector: float = 1.5
    """A transformed vector, for each further doubling beyond four second-level caches."""
    stored_vector: float = 1.7
    """A vector of an array that all tasks share at Winograd's points, for each such doubling."""
    prefetched_vector: float = 0.5
    staged_vector: float = 6.0
    """Moving a vector of the filter between its own format and that of Winograd's transform."""
    filter_vector: float = 1.7
    """Written to a level of the filter's ladder and read again."""
    task: float = 2000.0
    partial_vector: float = 12.0
    """Writing a vector of a filter gradient's partial sum, and adding it in later."""
    partial_line: float = 10.0
    """A contiguous piece of a filter gradient that a task writes, besides its elements."""


_ZEN = Prices()

_XEON = Prices(
    product_call=36.0,
    tile_store=1.4,
    broadcast=0.51,
    shifted_vector=1.1,
    channel_vector=0.67,
    summed_lanes=1.6,
    crowding=0.055,
    listed_row=3.8,
    patch=330.0,
    copied_vector=12.0,
    transposed_vector=15.0,
    single_element=2.9,
    fetched_element=0.25,
    jump=21.0,
    partial_position=12.0,
    spilled_patch=3.2,
    packed_weight=0.78,
    spilled_weight=0.81,
    reread_weight=0.054,
    transformed_vector=8.9,
    spilled_vector=7.7,
    distant_vector=0.93,
    stored_vector=4.6,
    prefetched_vector=1.3,
    staged_vector=13.0,
    filter_vector=7.2,
    task=800.0,
    partial_vector=10.0,
    partial_line=34.0,
)
"""The prices of Intel's servers, fitted on Ice Lake."""


def prices() -> Prices:
    """The prices of the processor that plans are made for."""
    return _XEON if target.current().is_xeon else _ZEN
