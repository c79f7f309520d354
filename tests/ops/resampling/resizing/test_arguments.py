"""Resizing's argument rules."""

import math

import numpy as np
import pytest

from tests.support.checks import assert_refused, check, refuses, same_bits
from tests.support.data import FLOAT16, FLOAT32, to_torch
from tests.support.layers import Resize

LAYER = Resize((2, 3, 5, 6), (7, 9))


@pytest.mark.parametrize("scales", [(0, 0), [0.0, -1.0], (None, None), np.zeros(2)], ids=str)
def test_a_scale_that_is_not_positive_is_not_given(scales, direction):
    case = direction(LAYER)
    assert same_bits(case.but(scales=scales).run(), case.run())


def test_each_axis_has_its_own_scale(direction):
    case = direction(LAYER)
    check(case.but(scales=(0, 1.6)))
    assert not same_bits(case.but(scales=(0, 1.6)).run(), case.run())


def test_aligned_corners_ignore_scales(direction):
    case = direction(LAYER).but(align_corners=True)
    assert same_bits(case.but(scales=(1.5, 1.6)).run(), case.run())


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("scale", [2.0**-31, 0.1, 1e30])
def test_extreme_scales(scale, antialias, direction):
    check(direction(LAYER).but(scales=(scale, scale), antialias=antialias))


def test_the_original_may_be_an_array_whose_values_are_not_read(layout):
    case = LAYER.gradient(layout=layout)
    given = case.but(original_image=np.full(case["original_image"], np.nan, FLOAT32))
    assert same_bits(given.run(), case.run())
    assert same_bits(given.map(to_torch).run(), case.run())
    with refuses("original_image", "float16", "float32"):
        case.but(original_image=np.zeros(case["original_image"], FLOAT16)).run()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("scales", 2.0),
        ("scales", (2.0,)),
        ("scales", (1, 1, 2, 2)),
        ("scales", (2.0, math.nan)),
        ("scales", (math.inf, 2.0)),
        ("scales", ("2", "2")),
        ("scales", (2.0**-32, 1.0)),
        ("align_corners", None),
        ("antialias", "yes"),
        ("data_format", "NCDHW"),
    ],
)
def test_bad_attributes(name, value, direction):
    assert_refused(direction(LAYER).but(**{name: value}), name)


@pytest.mark.parametrize("size", [(0, 9), (7,), 7, (7.0, 9.0), None], ids=str)
def test_bad_sizes(size):
    assert_refused(LAYER.forward().but(size=size), "size")


@pytest.mark.parametrize("shape", [(3, 5, 6), (1, 2, 3, 5, 6), (2, 3, 0, 6)], ids=str)
def test_images_have_four_axes_and_some_pixels(shape):
    array = np.ones(shape, FLOAT32)
    assert_refused(LAYER.forward().but(image=array), "image", shape)
    assert_refused(LAYER.gradient().but(grads=array), "grads", shape)
    for original in (shape, array):
        assert_refused(LAYER.gradient().but(original_image=original), "original_image", shape)


@pytest.mark.parametrize("shape", [(1, 3, 5, 6), (2, 4, 5, 6)], ids=str)
def test_the_gradient_has_the_originals_batch_and_channels(shape):
    assert_refused(LAYER.gradient().but(original_image=shape), "grads", "original_image")
