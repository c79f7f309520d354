"""The Triton kernels of max pooling, against PyTorch in float64."""

import numpy as np
import pytest

import gradkernels as gk
from gradkernels._ops.resampling.maxima.operators import _max_pool_lookup
from tests.gpu.sampling import seeds, variants
from tests.ops.resampling.max_pooling import test_arguments as arguments
from tests.ops.resampling.max_pooling import test_values as values
from tests.support.case import Case
from tests.support.checks import assert_accurate, check
from tests.support.data import LAYOUTS, TYPES, constant
from tests.support.max_pooling import MaxPool

pytestmark = pytest.mark.usefixtures("cases_on_device")

LAYERS = {
    "2/2 with a remainder": MaxPool((2, 8, 4, 5, 9), (2, 2, 2)),
    "3/2": MaxPool((1, 19, 3, 4, 7), (3, 3, 3), 2, 1, ceil_mode=True),
    "5/1": MaxPool((1, 3, 6, 11), (5, 5), 1, 2),
    "dilated, unbatched": MaxPool((3, 9, 13), (3, 2), 1, 1, (2, 3)),
    "gaps, in several tiles": MaxPool((2, 3, 1500), (2,), 11),
    "several tiles of channels": MaxPool((1, 72, 4, 6), (2, 2)),
    "global": MaxPool((3, 5, 2, 3, 7), (2, 3, 7)),
    "kernel past the input": values.MORE_LAYERS["kernel past the input"],
}
SMALL = MaxPool((2, 3, 5, 30), (3, 2), 2, 1)


def lookup(layer, layout, indices):
    given = layer.forward(layout=layout).arguments | {"indices": indices}
    return Case(_max_pool_lookup, {key: given[key] for key in given if key != "return_indices"})


@variants(LAYERS)
def test_matches_pytorch(name, dtype, layout):
    values.check_against_pytorch(LAYERS[name], dtype, layout)


@seeds(0, 60)
def test_random_layers(seed):
    values.check_against_pytorch(MaxPool.random(seed), TYPES[seed % 3], LAYOUTS[seed % 2])


def test_the_gradient_is_accurate_where_many_windows_share_a_winner():
    layer = MaxPool((1, 1, 200), (401,), 1, 200)
    check(layer.gradient(x=constant(1), grad_output=constant(0.1)))


def test_any_cell_or_none_may_be_named(layout):
    arguments.test_any_cell_or_none_may_be_named(SMALL, layout)
    shape = SMALL.gradient(layout=layout)["indices"].shape
    check(lookup(SMALL, layout, np.random.default_rng(0).integers(-1, 150, shape)))


def test_one_stray_is_found_wherever_it_points():
    case = MaxPool((1, 1, 2, 4, 4), (1, 2, 2)).gradient()
    for cell in 2, 8, 16:  # One window away along each axis.
        case["indices"].flat[0] = cell
        check(case)


@pytest.mark.parametrize("index", [-2, 150, 2**32, -(2**63)])
def test_an_index_outside_x_leaves_a_nan_and_touches_nothing_else(index):
    gradient = SMALL.gradient()
    indices = gradient["indices"]
    for case, spoilt in (gradient, (1, 2, 0, 0)), (lookup(SMALL, "first", indices), (1, 2, 1, 3)):
        indices[1, 2, 1, 3] = -1
        (expected,) = case.reference()
        indices[1, 2, 1, 3], expected[spoilt] = index, np.nan
        assert_accurate(*case.run_guarded(), expected)


def test_a_window_of_nothing_but_padding_has_no_winner_and_no_gradient(layout):
    case = MaxPool((2, 3, 2, 4), (2, 2), 1, (1, 0), (3, 1)).forward(layout=layout)
    check(case)
    y, indices = case.run()
    assert (indices == -1).all()
    window = {key: it for key, it in case.arguments.items() if key != "return_indices"}
    check(Case(gk.max_pool_grad, window | {"grad_output": np.ones_like(y), "indices": indices}))


def test_indices_in_the_other_layout_are_copied():
    check(SMALL.gradient().stored("last", ["indices"]))
