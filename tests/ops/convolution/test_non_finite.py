"""NaN and infinity are never swallowed, and spread no further than allowed."""

import numpy as np
import pytest

from tests.support.checks import assert_accurate, check, summary
from tests.support.data import activation_axes, with_value
from tests.support.layers import Conv

LAYERS = {
    "dense": Conv((2, 10, 5, 12, 22), 18, pads=(1,) * 6),
    "grouped": Conv((2, 6, 5, 12, 22), 9, pads=(1,) * 6, groups=3),
    "depthwise": Conv((2, 10, 5, 12, 22), 10, pads=(1,) * 6, groups=10),
    "strided": Conv((2, 6, 9, 12, 22), 7, strides=(2, 2, 2), pads=(1,) * 6),
}
CHANNEL = 3

pytestmark = [
    pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS),
    pytest.mark.parametrize("value", [np.nan, -np.inf]),
]


def channels_first(array, layout):
    return array.transpose(np.argsort(activation_axes(5, layout)))


def check_spread(case, layout, allowed_for):
    """Non-finite where the reference is; accurate outside `allowed_for(that)`."""
    expected = channels_first(*case.reference(), layout)
    reached = ~np.isfinite(expected)
    assert reached.any()
    for planned in case.plans():
        result = channels_first(*planned.run_guarded(), layout)
        assert not np.isfinite(result[reached]).any(), summary(planned)
        spared = ~allowed_for(reached)
        assert_accurate(result[spared], expected[spared], context=summary(planned))


@pytest.mark.parametrize("name", ["x", "out_backprop"])
def test_the_filter_gradient_keeps_it_to_its_channel_pairs(layer, value, name, layout):
    def own_pairs(reached):
        return np.broadcast_to(reached.any(axis=(2, 3, 4), keepdims=True), reached.shape)

    fill = with_value((1, CHANNEL, 2, 3, 5), value)
    check_spread(layer.filter_gradient(layout=layout, **{name: fill}), layout, own_pairs)


@pytest.mark.parametrize("corner", [0, -1])
@pytest.mark.parametrize("name", ["x", "out_backprop"])
def test_the_filter_gradient_sees_it_in_a_corner(layer, value, name, corner, layout):
    fill = with_value((corner,) * 5, value)
    case = layer.filter_gradient(layout=layout, **{name: fill})

    def pairs(results):
        return ~np.isfinite(channels_first(*results, layout)).all(axis=(2, 3, 4))

    for planned in case.plans():
        assert np.array_equal(pairs(planned.run_guarded()), pairs(case.reference()))


@pytest.mark.parametrize("position", [(2, 3, 5), (0, 0, 0), (-1, -1, -1)], ids=str)
@pytest.mark.parametrize("direction", [Conv.forward, Conv.input_gradient])
def test_activations_keep_it_to_its_windows(layer, value, direction, position, layout):
    fill = with_value((1, CHANNEL, *position), value)
    case = direction(layer, layout=layout, x=fill, out_backprop=fill)
    check_spread(case, layout, lambda reached: reached)


@pytest.mark.parametrize("direction", [Conv.forward, Conv.input_gradient])
def test_a_weight_keeps_it_to_its_channel(layer, value, direction, layout):
    def own_channel(reached):
        return np.broadcast_to(reached.any(axis=(0, 2, 3, 4), keepdims=True), reached.shape)

    fill = with_value((CHANNEL, 0, 1, 1, 1), value)
    check_spread(direction(layer, layout=layout, filter=fill), layout, own_channel)


def test_a_bias_keeps_it_to_its_channel(layer, value, layout):
    check(layer.forward(layout=layout, bias=with_value(CHANNEL, value)))
