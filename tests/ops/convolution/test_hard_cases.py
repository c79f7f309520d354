"""Filter gradients of kinds that other libraries have got wrong."""

import numpy as np
import pytest

import gradkernels as gk
from tests.support import storage
from tests.support.checks import assert_refused, check, threads
from tests.support.data import BFLOAT16, FLOAT16, constant, normal, rectified
from tests.support.layers import Conv

SAME = (1,) * 6


def test_groups_with_a_stride_larger_than_the_filter(direction):
    check(direction(Conv((2, 18, 7, 9, 6), 12, (2, 2, 2), (4, 3, 1), SAME, groups=3)))


def test_padding_larger_than_the_filter(direction):
    check(direction(Conv((2, 3, 3, 4, 2), 5, (2, 3, 1), pads=(3, 3, 4, 4, 2, 2))))


def test_same_padding_of_an_even_dilated_filter(direction):
    pads = gk.same_pads((6, 7, 8), (2, 4, 2), (1, 1, 1), (1, 1, 3))
    layer = Conv((2, 3, 6, 7, 8), 4, (2, 4, 2), pads=pads, dilations=(1, 1, 3))
    assert (pads, layer.y[2:]) == ((0, 1, 1, 2, 1, 2), (6, 7, 8))
    check(direction(layer))


def test_sliced_input_and_a_gradient_of_stride_zero():
    case = Conv((2, 3, 5, 6, 7), 4, pads=SAME).filter_gradient(out_backprop=constant(0.5))
    check(case.map(storage.sliced, ["x"]).map(storage.expanded, ["out_backprop"]))


def test_an_empty_batch_gives_zeros():
    (dw,) = Conv((0, 3, 4, 4, 4), 5).filter_gradient().run_guarded()
    np.testing.assert_array_equal(dw, np.zeros((5, 3, 3, 3, 3), np.float32), strict=True)


def test_bfloat16_counts_past_256_over_the_batch(layout):
    case = Conv((600, 2, 2, 2, 2), 2, (2, 2, 2)).filter_gradient(BFLOAT16, layout, all=constant(1))
    for planned in case.plans():
        assert (planned.run_guarded()[0] == 600).all()


def test_bfloat16_sum_over_the_batch(layout):
    check(Conv((256, 3, 2, 4, 4), 8, (2, 4, 4), (2, 4, 4)).filter_gradient(BFLOAT16, layout))


def test_bfloat16_sum_over_space(layout):
    layer = Conv((1, 2, 24, 24, 24), 2, pads=SAME)
    check(layer.filter_gradient(BFLOAT16, layout, all=normal(1, 0.3)))


def test_long_float32_sum_of_equal_terms(layout):
    layer = Conv((2, 2, 64, 64, 64), 2, pads=SAME)
    check(layer.filter_gradient(layout=layout, x=constant(0.1), out_backprop=constant(1)))


def test_a_result_beyond_float16s_range():
    layer = Conv((1, 1, 16, 16, 16), 1, (1, 1, 1))
    for case in layer.filter_gradient(FLOAT16, x=constant(8), out_backprop=constant(4)).plans():
        assert case.run()[0].item() == 131072
        assert case.but(out=np.zeros((1,) * 5, FLOAT16)).run()[0].item() == np.inf


def test_a_batch_stride_beyond_int32():
    check(Conv((2, 2, 4, 4, 4), 3).filter_gradient(BFLOAT16).map(storage.far_batch, ["x"]))


@pytest.mark.parametrize(
    ("x", "groups", "name"), [((1, 4, 4, 4, 4), 2, "groups"), ((1, 2, 2, 4, 4), 1, "filter_size")]
)
def test_groups_that_split_a_channel_and_a_filter_larger_than_the_input(x, groups, name):
    case = Conv((1, 2, 4, 4, 4), 3).filter_gradient()
    assert_refused(case.but(x=np.ones(x, np.float32), groups=groups), name)


@pytest.mark.parametrize(
    "layer",
    [
        Conv((2, 128, 1, 1, 1), 16, (5, 5, 5), pads=(2,) * 6),
        Conv((3, 20, 1, 2, 9), 18, (3, 5, 3), pads=(1, 1, 2, 2, 1, 1), filter_format="DHWCN"),
        Conv((2, 9, 4, 5, 3), 9, pads=(6,) * 6, dilations=(6, 2, 6), groups=9),
        Conv((2, 5, 2, 9, 2), 7, (5, 3, 4), (2, 2, 1), (4, 0, 1, 1, 0, 3)),
        Conv((40, 16, 1, 24, 24), 16, pads=SAME),
    ],
)
def test_taps_that_meet_only_padding(layer, direction, layout):
    check(direction(layer, layout=layout, all=rectified))


def test_the_gradient_of_a_tap_that_meets_only_padding_is_exactly_zero():
    case = Conv((32, 16, 1, 2, 2), 16, (5, 5, 5), pads=(2,) * 6).filter_gradient(all=rectified)
    (expected,) = case.reference()
    for planned in case.plans():
        assert np.array_equal(planned.run_guarded()[0] == 0, expected == 0)


def test_a_threads_scratch_is_bounded_under_a_huge_filter():
    layer = Conv((2, 257, 33, 33, 33), 64, (16,) * 3, (8,) * 3, (15,) * 6, (2,) * 3)
    x, filter = (np.empty(shape, np.float32) for shape in (layer.x, layer.filter))
    window = (1, 1, *layer.strides), layer.pads, (1, 1, *layer.dilations), 1, "NCDHW"
    with threads(1):
        plan = gk.explain(gk.conv3d, x, filter, *window)
    assert plan.workspace_bytes < filter.nbytes + (64 << 20)
