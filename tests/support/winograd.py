"""Winograd's designs and tiles, whether or not the cost model would choose them."""

import contextlib
import itertools
import math
from unittest import mock

from gradkernels._core import dispatch
from gradkernels._ops.convolution.cpu import choice
from gradkernels._ops.convolution.cpu.winograd import designs, tiles


@contextlib.contextmanager
def offering(is_stored, chosen=None):
    """Only the designs that store the activations, or only the others; with the `chosen` tiles."""

    def offered(geometry, of_filter):
        every = designs.winograd_designs(geometry, of_filter)
        return (it for it in every if ("stored" in it.label) == is_stored)

    def tilings(geometry):
        along = zip(map(tiles._axis_tilings, geometry.axes), chosen, strict=True)
        return [tuple(next(t for t in axis if t.tile == tile) for axis, tile in along)]

    def forget():
        dispatch.forget_plans()

    with (
        mock.patch.object(choice, "winograd_designs", offered),
        mock.patch.object(designs, "tilings", tilings if chosen else tiles.tilings),
    ):
        forget()
        try:
            yield
        finally:
            forget()


def _roughest(taps):
    """The tiles for a filter that amplify errors the most, of those that are allowed."""
    choices = itertools.product(*([t for t in tiles.TILES if t.taps == count] for count in taps))
    factors = {chosen: math.prod(map(tiles.amplification, chosen)) for chosen in choices}
    allowed = [chosen for chosen, factor in factors.items() if factor <= tiles._MOST_AMPLIFICATION]
    return max(allowed, key=factors.get)


ONE_TAP = tiles.Tile(1, 1)
CHOICES = [(ONE_TAP, ONE_TAP, tile) for tile in tiles.TILES[1:]] + [
    _roughest(taps)
    for taps in [(3, 3, 3), (1, 3, 3), (2, 2, 2), (4, 4, 4), (5, 5, 5), (1, 5, 5), (3, 1, 7)]
]
"""Each tile alone, and the combinations that amplify rounding errors the most."""
