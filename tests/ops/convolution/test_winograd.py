"""Each of Winograd's designs and tiles, whether or not the cost model would choose it."""

import numpy as np
import pytest

from tests.support.checks import assert_accurate, same_bits, threads
from tests.support.data import normal, rectified
from tests.support.layers import Conv
from tests.support.winograd import CHOICES, offering

LAYERS = {
    "3D": Conv((2, 40, 5, 7, 9), 70, pads=(1,) * 6),
    "2D": Conv((3, 150, 9, 13), 136, (3, 3), (1, 1), (1, 0, 2, 1), (1, 1)),
    "dilated, in groups": Conv((1, 38, 11, 14), 42, (3, 2), (1, 1), (2,) * 4, (2, 3), groups=2),
    "1D": Conv((2, 33, 301), 20, (7,), (1,), (3, 3), (1,)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_design_is_accurate_and_the_same_on_any_thread_count(name, is_stored, direction, layout):
    case = direction(LAYERS[name], layout=layout).but(implementation="winograd")
    with offering(is_stored):
        assert ("stored" in case.explain().tiling) == is_stored
        results = case.run_guarded()
        for count in 1, 7:
            with threads(count):
                assert same_bits(case.run(), results)
    assert_accurate(*results, *case.reference())


def test_a_strided_filter_gradient_has_its_phases_for_channels(is_stored, layout):
    layer = Conv((2, 21, 9, 12, 15), 70, (3, 4, 7), (1, 2, 3), (1, 1, 2, 0, 3, 3))
    case = layer.filter_gradient(layout=layout).but(implementation="winograd")
    with offering(is_stored):
        assert_accurate(*case.run_guarded(), *case.reference())


def test_a_window_of_zeros_gives_the_bias_wherever_the_other_values_are(is_stored, layout):
    def two_islands(rng, shape):
        values = np.zeros(shape)
        values[0, 3, 2, 2], values[1, -1, 6, 9] = normal()(rng, 2)
        return values

    case = LAYERS["2D"].forward(layout=layout, x=two_islands).but(implementation="winograd")
    with offering(is_stored):
        (result,), (expected,) = case.run(), case.reference()
    bias = np.broadcast_to(
        case["bias"][:, None, None] if layout == "first" else case["bias"], result.shape
    )
    assert ((result == bias) == (expected == bias)).all()


@pytest.mark.parametrize("chosen", CHOICES, ids=lambda c: "×".join(f"F{tuple(t)}" for t in c))
def test_the_tiles_keep_the_error_bound_on_non_negative_activations(chosen, direction):
    sizes, kernel = [2 * tile.points - 1 for tile in chosen], tuple(tile.taps for tile in chosen)
    layer = Conv((2, 130, *sizes), 16, kernel)
    case = direction(layer, x=rectified).but(implementation="winograd")
    with offering(False, chosen):
        assert_accurate(*case.run(), *case.reference())
