"""The filter gradient on HiFloat8 inputs."""

import numpy as np
import pytest

from gradkernels import hifloat8
from tests.support import storage
from tests.support.checks import assert_equal_values, check, refuses, same_bits
from tests.support.data import FLOAT32, HIFLOAT8, to_torch
from tests.support.layers import Conv

LAYERS = {
    "3x3x3": Conv((2, 20, 5, 6, 11), 18, pads=(1,) * 6),
    "strided": Conv((2, 9, 7, 8, 19), 20, strides=(2, 2, 2), pads=(1,) * 6),
    "thin": Conv((2, 1, 5, 6, 21), 3, dilations=(1, 2, 2)),
}
VALUES = hifloat8.decode(hifloat8.from_bits(np.arange(256, dtype=np.uint8)))


def holding(values):
    return lambda rng, shape: np.reshape(values, shape)


def check_decodes(layer, layout, name, values):
    case = layer.filter_gradient(HIFLOAT8, layout, all=holding(1.0), **{name: holding(values)})
    for forced in case.implementations():
        assert_equal_values(forced.run_guarded()[0].ravel(), values, forced["implementation"])


@pytest.mark.parametrize("name", LAYERS)
def test_matches_float64(name, layout):
    case = LAYERS[name].filter_gradient(HIFLOAT8, layout)
    check(case)
    assert case.run()[0].dtype == FLOAT32
    assert same_bits(case.map(to_torch).run(), case.run())


def test_every_code_along_the_channels(layout):
    check_decodes(Conv((1, 256, 1, 1, 1), 1, (1, 1, 1)), layout, "x", VALUES)
    check_decodes(Conv((1, 1, 1, 1, 1), 256, (1, 1, 1)), layout, "out_backprop", VALUES)


def test_every_finite_code_along_a_row(layout):
    finite = VALUES[np.isfinite(VALUES)]
    check_decodes(Conv((1, 1, 1, 1, finite.size), 1, (1, 1, finite.size)), layout, "x", finite)


@pytest.mark.parametrize("target", [{"lanes": 4}, {"lanes": 16}, {"isa": "generic"}], ids=str)
def test_every_code_on_other_targets(target):
    from gradkernels._cpu.target import use

    with use(**target):
        check_decodes(Conv((1, 256, 1, 1, 1), 1, (1, 1, 1)), "last", "x", VALUES)


@pytest.mark.parametrize("kind", ["fortran", "sliced", "negative", "broadcast"])
def test_any_strides(kind):
    def restored(array):
        return hifloat8.from_bits(storage.READABLE[kind](hifloat8.to_bits(array)))

    check(LAYERS["3x3x3"].filter_gradient(HIFLOAT8).map(restored))


def test_refuses_groups_plain_codes_and_mixed_types():
    with refuses("x", "groups"):
        Conv((1, 4, 3, 3, 3), 4, groups=2).filter_gradient(HIFLOAT8).run()
    case = LAYERS["thin"].filter_gradient(HIFLOAT8)
    with refuses("x", "uint8", "from_bits"):
        case.map(hifloat8.to_bits).run()
    with refuses("out_backprop", "hifloat8", "float32"):
        case.map(hifloat8.decode, ["out_backprop"]).run()
